# shellcheck shell=sh disable=SC2154,SC2015
# The login node's side of pools. It follows spool.sh. No function here starts a process for each job.
#
#   pools/UID/feed           lines for the runner of that allocation, each led by its length:
#                              job KEY LAUNCH CPUS BYTES GPUS SECONDS | drop KEY | cancel KEY
#                              | signal KEY REQUEST NAME | leave
#   pools/UID/log            the runner's lines, which runner_log.py reads
#   pools/UID/began          the runner's own lock, which stops a second start
#   jobs/UID/lock[.INDEX].N  the lock on one offer of a job or task: a file that names the runner that started
#                            it, or a directory if the broker took it back
#
# A KEY is UID_INDEX_N. The rest of a pooled job's folder is like any other's.

# begin_files DIRECTORY...: the directories are the broker's own, and so private.
begin_files() {
    written='' scripts='' bytes=0
    cd "$spool/jobs" || exit
    # shellcheck disable=SC2174 # The directories above are not ours, and keep the login's umask.
    [ $# = 0 ] || mkdir -p -m 700 -- "$@" 2>/dev/null
}

# put FILE TEXT: a job may be reading an earlier copy, so that is replaced in one step.
put() {
    hb_put "$2" >"$1" || { [ -e "$1" ] && hb_put "$2" | cat >|"$1.new" && mv -f "$1.new" "$1"; }
}

# files UID NUMBER BYTES SCRIPT LAUNCH
files() {
    [ ! -e "$1/closed" ] || return
    put "$1/script.$2" "$4" && put "$1/launch.$2" "$5" || unwritten=1
    written="$written $1/script.$2 $1/launch.$2" scripts="$scripts $1/script.$2" bytes=$((bytes + $3))
} 2>/dev/null

# Over NFS a shell does not learn that a file did not fit, and a script that was cut short might succeed.
# shellcheck disable=SC2086 # The names have no spaces.
end_files() {
    [ -z "$written" ] || { [ $(($(cat $written | wc -c))) = "$bytes" ] && chmod u+x $scripts; } || unwritten=1
    written='' scripts='' bytes=0
} 2>/dev/null

# add_manifest UID JSON: a restore takes a manifest to mean that the files are there.
add_manifest() {
    [ -z "$unwritten" ] || return
    { [ -d "$1" ] || mkdir -m 700 "$1"; } && printf '\nsent %s\n' "$2" >>"$1/result" || unwritten=1
} 2>/dev/null

# choose_lock UID SUFFIX N: pass over the locks that the broker has taken before.
choose_lock() {
    number=$3
    while [ -d "$1/lock$2.$number" ]; do number=$((number + 1)); done
    locks="$locks $1/lock$2.$number"
}

# take_locks: take all that have been chosen, and show who has each, in order. A runner's lock is empty for a
# moment while it is being written, and for good if its node crashed just then.
take_locks() {
    for lock in $locks; do [ -d "${lock%/*}" ] || mkdir -m 700 "${lock%/*}"; done
    # shellcheck disable=SC2086
    mkdir $locks
    for lock in $locks; do
        holder=-
        if [ -d "$lock" ]; then
            holder=broker
        elif ! read -r holder <"$lock"; then
            holder=-
            [ -z "$(find "$lock" -mmin +1)" ] || holder=unknown
        fi
        say lock "${lock##*.}" "$holder"
    done
    locks=
} 2>/dev/null

# open_pool UID: both files exist before anybody looks for them, because NFS remembers that a name was missing.
open_pool() {
    pool=$spool/pools/$1
    [ -e "$pool/log" ] || { mkdir -p "$pool" && true >>"$pool/feed" && true >>"$pool/log"; }
} 2>/dev/null

# feed TEXT
feed() {
    [ -z "$unwritten" ] && hb_put "$1" | cat >>"$pool/feed" || say unfed
} 2>/dev/null

# read_log OFFSET BYTES
read_log() {
    if [ -r "$pool/log" ]; then
        say log
        dd if="$pool/log" bs="$2" skip="$1" count=1 iflag=skip_bytes 2>/dev/null || say unread
    elif [ -e "$pool/log" ]; then
        say unread
    fi
}

locks=
