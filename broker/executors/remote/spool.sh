# shellcheck shell=sh disable=SC2154
# What a lease holder does in its site's spool. The broker has set $spool and $epoch.
#
#   epochs/N                the newest lease that has acted here
#   inbox/RECORD            starts and exits, all in the file's name, until the broker has stored them
#   jobs/UID/try.N          the claim on a try, and then its receipt
#   jobs/UID/script.N       the user's script; launch.N says how to run it
#   jobs/UID/mark           the run-once mark: a link to a native id, or a plain file if the broker took it
#   jobs/UID/run[.INDEX]    how often the job has started, and where its output goes
#   jobs/UID/report.*       the wrapper's own notes on one start
#   jobs/UID/closed[.INDEX] it has had its final state, and may not start again

# With -C, `>` creates a file only if it is not there, which makes it a lock.
set -C

prepare() {
    [ -d "$spool/jobs" ] && [ -d "$spool/inbox" ] && [ -d "$spool/epochs" ] && return
    mkdir -p "$spool" && chmod 700 "$spool" && mkdir -p "$spool/jobs" "$spool/inbox" "$spool/epochs"
}

# Stop here if a later holder of the lease has been at work.
fence() {
    prepare 2>/dev/null
    for file in "$spool"/epochs/[0-9]*; do
        if [ -e "$file" ] && [ "${file##*/}" -gt "$epoch" ]; then
            say fenced
            exit
        fi
    done
    [ -e "$spool/epochs/$epoch" ] && return
    true 2>/dev/null >"$spool/epochs/$epoch" || return 0
    for file in "$spool"/epochs/[0-9]*; do
        [ "${file##*/}" -ge "$epoch" ] || rm -f "$file"
    done
}

# Show whether the spool takes writes.
probe() {
    say probe
    { prepare && printf '%4096s' '' | cat >|"$spool/probe" && rm -f "$spool/probe" && say writable; } 2>&1
}

inbox() {
    say inbox
    cd "$spool/inbox" 2>/dev/null && printf '%s\n' *
}

# discard RECORD...
discard() {
    cd "$spool/inbox" && rm -f -- "$@"
}

# folders UID...: a mark can be taken before the try that is on its way has made the folder.
folders() {
    cd "$spool/jobs" && mkdir -p -- "$@"
}

# mark UID [HOLDER]: take the mark for a native id, or for "broker", if it is free. Then show who has it,
# and which tasks have started.
mark() {
    dir=$spool/jobs/$1
    case ${2-} in
    '') ;;
    broker) true 2>/dev/null >"$dir/mark" ;;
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

# close UID SUFFIX
close() {
    true 2>/dev/null >|"$spool/jobs/$1/closed$2"
}

# scrub UID...: remove what holds the request's text and variables.
scrub() {
    cd "$spool/jobs" || return
    for uid; do
        shift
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

# output_paths UID SUFFIX: set $stdout and $stderr to the files that the wrapper opened.
# shellcheck disable=SC2034
output_paths() {
    { read -r _ && IFS= read -r stdout && IFS= read -r stderr; } 2>/dev/null <"$spool/jobs/$1/run$2"
}

# stderr_tail UID SUFFIX BYTES
stderr_tail() {
    output_paths "$1" "$2" && [ -f "$stderr" ] || return
    say tail "$1"
    tail -c "$3" "$stderr"
}

# once UID NAME: succeed only the first time, so that a repeated request sends no second signal.
once() {
    true 2>/dev/null >"$spool/jobs/$1/once.$2" && return
    [ -e "$spool/jobs/$1/once.$2" ] || run 'echo "the spool cannot be written" >&2; false'
    return 1
}

# post UID FILE SIGNAL: leave a signal for a wrapper that watches for them.
post() {
    echo "$3" >>"$spool/jobs/$1/$2"
}
