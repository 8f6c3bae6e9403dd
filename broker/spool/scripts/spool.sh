# shellcheck shell=sh disable=SC2154
# What a lease holder does in its site's spool. The broker has set $hb_spool and $hb_epoch, and $hb_in_use if
# the spool must already exist. Except in a submission, $spool is set as well.
#
#   epochs/N                the epoch of the newest lease holder that has acted here
#   serial                  the database's count of this site's writes, which shows a restore; see results.sh
#   wrapper-DIGEST.sh       wrapper.sh, which every job runs
#   inbox/RECORD            starts and exits, all in the file's name, until the broker has stored them
#   jobs/UID/try.N          the claim on submission N, and then the submit command's result
#   jobs/UID/script.N       the user's script; launch.N says how to run it
#   jobs/UID/script.N.sh    what the scheduler is given, which the wrapper replaces with the user's script; it
#                           is named kept.N.sh, and outlasts the job, if the script may ask for its own path
#   jobs/UID/*.log          what the scheduler itself prints; copied[.INDEX] counts the lines passed on
#   jobs/UID/mark           the run lock: a link to a native id, or a plain file if the broker took it, which
#                           says why unless that was for a cancel
#   jobs/UID/run[.INDEX]    how often the job has started, and where its output goes
#   jobs/UID/report.*       the wrapper's working file for one start; in a full spool it becomes the exit record
#   jobs/UID/value.*        what the script wrote to $HPC_RESULT in one start, if anything
#   jobs/UID/failure.*      the step, such as loading a module, that kept the script from starting
#   jobs/UID/once.REQUEST   the claim on sending one request's signal; see signal.sh
#   jobs/UID/signals*       signals for the wrapper to pass on, where the scheduler cannot send them
#   jobs/UID/updated        exists once the job has been updated; see `after_update` in executors/interface.py
#   jobs/UID/std*           logs that were saved when the working directory was removed; see workdir.sh
#   jobs/UID/lock*, pools/  the files of pools; see feed.sh
#   jobs/UID/host.*, host/  the queue of a host with no scheduler; see executors/host/queue.sh
#   jobs/UID/result         what a restored database needs: manifests, wrapper records, a cancel, the result
#   jobs/UID/closed[.INDEX] the allocation, or that task of it, has ended and may not start again
#
# UID is an allocation's uid. A job's first allocation has the job's own.
# In the end, pack.sh moves all that is still needed into `closed`, and removes the rest.

# With -C, `>` creates a file only if it is not there, which makes it a lock.
set -C

is_whole() {
    for hb_file in jobs inbox epochs; do
        [ -r "$hb_spool/$hb_file/." ] || return
    done
}

# A spool that has jobs is never made anew. Its file system may only be away, and an empty copy would tell
# that those jobs left no record.
prepare() {
    is_whole && return
    if [ -n "$hb_in_use" ]; then
        ls -- "$hb_spool/jobs/." "$hb_spool/inbox/." "$hb_spool/epochs/." >/dev/null
        return 1
    fi
    mkdir -p "$hb_spool" && chmod 700 "$hb_spool" &&
        mkdir -p "$hb_spool/jobs" "$hb_spool/inbox" "$hb_spool/epochs" && is_whole
}

# Stop here if the spool cannot be read, because a missing file would then prove nothing.
require_spool() {
    is_whole && return
    hb_errors=$(prepare 2>&1) && return
    say unreadable
    printf '%s' "$hb_errors"
    exit
}

# Stop here if a later holder of the lease has been at work.
fence() {
    require_spool
    for hb_file in "$hb_spool"/epochs/[0-9]*; do
        if [ -e "$hb_file" ] && [ "${hb_file##*/}" -gt "$hb_epoch" ]; then
            say fenced
            exit
        fi
    done
    [ -e "$hb_spool/epochs/$hb_epoch" ] && return
    true 2>/dev/null >"$hb_spool/epochs/$hb_epoch" || return 0
    for hb_file in "$hb_spool"/epochs/[0-9]*; do
        [ "${hb_file##*/}" -ge "$hb_epoch" ] || rm -f "$hb_file"
    done
}

# probe FILES: show whether the spool has room for so many files. Over NFS, only closing a file tells that it
# does not fit, and `cat` checks that. The names are new each time, because a file that an earlier probe left
# could still be written where no other can be made.
probe() {
    say probe
    count=0
    while [ "$count" -lt "$1" ] && { printf '%4096s' '' | cat >|"$spool/inbox/.probe.$$.$count"; } 2>&1; do
        count=$((count + 1))
    done
    rm -f "$spool"/inbox/.probe.*
    [ "$count" -lt "$1" ] || say writable
}

# Unlike a pattern of the shell's, `ls` fails if it could not read the whole directory.
inbox() {
    require_spool
    say inbox
    QUOTING_STYLE=literal LC_ALL=C ls -- "$spool/inbox" 2>&1 && say complete
}

# discard RECORD...
discard() {
    cd "$spool/inbox" && rm -f -- "$@"
}

# folders UID...: make the jobs' folders. A run lock may have to be taken before a submission that is still on
# its way has made one.
folders() {
    cd "$spool/jobs" && mkdir -p -- "$@"
}

# mark UID [HOLDER]: take the run lock for a native id, or for the broker, if it is free. Then show who has it,
# and which tasks have started. "broker" stands for a cancel, and "broker-REASON" for anything else.
mark() {
    dir=$spool/jobs/$1
    case ${2-} in
    '') ;;
    broker) true 2>/dev/null >"$dir/mark" ;;
    broker-*) echo "$2" 2>/dev/null >"$dir/mark" ;;
    *) ln -s "$2" "$dir/mark" 2>/dev/null ;;
    esac
    holder=- started=0 closed=0
    if [ -L "$dir/mark" ]; then
        holder=$(readlink "$dir/mark") || return
    elif [ -f "$dir/mark" ]; then
        holder=broker
    fi
    [ -e "$dir/run" ] && started=1
    [ -e "$dir/closed" ] || [ ! -d "$dir" ] && closed=1
    say mark "$1" "$holder" "$started" "$closed"
    for file in "$dir"/run.[0-9]*; do
        [ ! -e "$file" ] || echo "${file##*.}"
    done
}

# seal UID SUFFIX: keep the allocation, or with a SUFFIX such as `.3` that task, from starting again. A folder
# that is gone does that too.
seal() {
    true 2>/dev/null >>"$spool/jobs/$1/closed$2" || [ ! -d "$spool/jobs/$1" ] || say unsealed
}

# packed UID: the lines of a folder that has been packed.
packed() {
    [ ! -s "$spool/jobs/$1/closed" ] || LC_ALL=C sed '/^end$/q' <"$spool/jobs/$1/closed"
}

# drop FILE...: remove these files of jobs' folders.
drop() {
    cd "$spool/jobs" && rm -f -- "$@"
}

# scrub UID...: remove what holds the request's text and variables, and the values that have been read.
scrub() {
    cd "$spool/jobs" || return
    for uid; do
        shift
        # An array may have more of these than one command can take.
        for file in "$uid"/value.* "$uid"/failure.*; do
            [ -e "$file" ] || continue
            find "$uid" \( -name 'value.*' -o -name 'failure.*' \) -prune -exec rm -rf {} +
            break
        done
        set -- "$@" "$uid"/script.* "$uid"/launch.*
    done
    rm -f -- "$@"
}

# untouched MINUTES
untouched() {
    say untouched
    cd "$spool/jobs" && find . ! -name . -prune -mmin "+$1"
}

# sweep UID...
sweep() {
    cd "$spool/jobs" 2>/dev/null || { say swept; return; }
    rm -rf -- "$@" && say swept
}

# output_paths UID SUFFIX: set $stdout and $stderr to the files that the wrapper opened, and $log to the
# scheduler's own. If tasks share that log, $log_id is the number that this task's lines hold.
# shellcheck disable=SC2034
output_paths() {
    log='' log_id=''
    read_paths 2>/dev/null <"$spool/jobs/$1/run$2" || read_paths <<END
$(packed "$1" | LC_ALL=C sed -n "s|^\./run$2:||p")
END
}

# shellcheck disable=SC2034
read_paths() {
    read -r _ && IFS= read -r stdout && IFS= read -r stderr && { IFS= read -r log; read -r log_id || :; }
}

# copy_log UID SUFFIX: add the scheduler's new lines to the job's standard error, where it would have put them.
copy_log() {
    output_paths "$1" "$2" && [ -s "$log" ] && [ -f "$stderr" ] || return
    counter=$spool/jobs/$1/copied$2 copied=0
    [ ! -s "$counter" ] || read -r copied <"$counter"
    copied=$(
        LC_ALL=C awk -v id="$log_id" -v copied="$copied" '
            (id == "" || $0 ~ "(^|[^0-9])" id "([^0-9]|$)") && ++count > copied { print }
            END { print count + 0 >"/dev/stderr" }' <"$log" 2>&1 >>"$stderr"
    ) && echo "$copied" >|"$counter"
}

# stderr_tail UID SUFFIX BYTES
stderr_tail() {
    output_paths "$1" "$2" && [ -f "$stderr" ] || return
    say tail "$1"
    tail -c "$3" "$stderr"
}

# post UID FILE LINE: add a line to a file that the wrapper looks at, such as a signal or the note of an update.
post() {
    echo "$3" >>"$spool/jobs/$1/$2"
}
