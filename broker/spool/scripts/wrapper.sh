#!/bin/sh
# shellcheck disable=SC2154
# Runs inside the job: takes the run lock, records the start, runs the user's script, records its exit.
# Usage: wrapper.sh JOB_FOLDER SUBMISSION
#
# Every name here starts with hb_, so that none collides with a variable of the job's.

hb_dir=$1 hb_try=$2
hb_refused=97

# The launch file sets the hb_ variables that are not set here, and defines hb_exec.
[ -r "$hb_dir/launch.$hb_try" ] || exit "$hb_refused"
# shellcheck source=/dev/null
. "$hb_dir/launch.$hb_try"
[ -n "${hb_whole-}" ] && [ -n "$hb_id" ] || exit "$hb_refused"

# hb_insist SECONDS COMMAND...: a quota or a file server may recover, so the command is tried for that long.
hb_insist() {
    hb_left=$1
    shift
    until "$@" 2>/dev/null; do
        [ "$hb_left" -gt 0 ] || return 1
        hb_left=$((hb_left - 1))
        sleep 1
    done
}

# bash has the time in a variable, which saves a process. If a trapped signal comes while bash 5.2 expands a
# word with `$(` in it, the signal is lost and the shell may exit. Code that runs under traps uses backquotes.
hb_read_clock() {
    # shellcheck disable=SC2006,SC3028
    hb_now=${EPOCHSECONDS:-`date +%s`}
}

hb_task=${hb_index:+.$hb_index}
case $hb_dropped in *" $hb_index "*) exit "$hb_refused" ;; esac

# An empty file appears whole or not at all, so a record is all in its name.
hb_record=${hb_dir%/jobs/*}/inbox/${hb_dir##*/},$hb_id,$hb_index

hb_start=0
[ ! -s "$hb_dir/run$hb_task" ] || read -r hb_start <"$hb_dir/run$hb_task"
hb_start=$((hb_start + 1))
hb_report=$hb_dir/report$hb_task.$hb_start
hb_signals=$hb_dir/signals$hb_task.$hb_start
# These two files exist only if the job writes them.
hb_result=$hb_dir/value$hb_task.$hb_start
hb_failure=$hb_dir/failure$hb_task.$hb_start

# Take the run lock, make every file that will be needed later, and record the start. This fails if the spool
# is full.
# shellcheck disable=SC2317 # hb_insist calls it
hb_begin() {
    [ -e "$hb_dir/closed" ] || [ -e "$hb_dir/closed$hb_task" ] || [ ! -d "$hb_dir" ] && exit "$hb_refused"
    if ! ln -s "$hb_id" "$hb_dir/mark"; then
        [ -L "$hb_dir/mark" ] || [ -e "$hb_dir/mark" ] || return
        [ "$(readlink "$hb_dir/mark")" = "$hb_id" ] || exit "$hb_refused"
    fi
    true >>"$hb_report"
    # The file for signals exists from the start, because NFS remembers for a minute that a name was missing.
    { [ -z "$hb_by_file" ] || true >>"$hb_signals"; } &&
        printf '%s\n' "$hb_start" "$hb_stdout" "$hb_stderr" "$hb_log" "$hb_log_id" 1<>"$hb_dir/run$hb_task" &&
        hb_read_clock && hb_began=$hb_now && true >"$hb_record,$hb_start,$hb_now" && return
    # No trace may suggest that the script began.
    [ "$hb_start" != 1 ] || rm -f "$hb_dir/run$hb_task"
    return 1
}

# A spool that has no room for another file still lets one be renamed.
# shellcheck disable=SC2317 # hb_insist calls it
hb_end() {
    true >"$1" || mv -f "$hb_report" "$1"
}

# hb_finish CODE HOW. If the record cannot be written, the scheduler's report of this exit stands in for it.
hb_finish() {
    hb_has_result=
    [ ! -s "$hb_result" ] || hb_has_result=,result
    hb_read_clock
    hb_insist 120 hb_end "$hb_record,$hb_start,$hb_now,$1,$2,$hb_stopped$hb_has_result"
    case " $hb_reserved " in *" $1 "*) exit 1 ;; esac
    exit "$1"
}

# hb_open FILE: make it ready for appending. A requeued job keeps what its earlier attempts wrote.
hb_open() {
    [ -d "${1%/*}/" ] || mkdir -p -- "${1%/*}"
    [ -z "$hb_umask" ] || (umask "$hb_umask" && true >>"$1") || return
    if [ "$hb_start" = 1 ] && [ -z "$hb_append" ]; then true >"$1"; else true >>"$1"; fi
}

# A short script is read into $hb_text. The shell may count characters and not bytes. It then counts too few,
# and `wc` decides.
hb_script_is_whole() {
    hb_text=
    if [ "$hb_size" -lt 4096 ]; then
        while IFS= read -r hb_line; do
            hb_text="$hb_text$hb_line
"
        done <"$hb_dir/script.$hb_try" && hb_text=$hb_text$hb_line
    fi
    [ "${#hb_text}" = "$hb_size" ] && return
    hb_text=
    [ "$(($(wc -c <"$hb_dir/script.$hb_try")))" = "$hb_size" ]
}

# Writing $hb_text with printf avoids starting `ln`. But the file is first emptied and then filled, which is
# safe only while nothing else uses it.
hb_replace_batch_script() {
    [ -n "$hb_text" ] && [ -z "$hb_index" ] && [ "$hb_start" = 1 ] && [ "$hb_wait" = 0 ] &&
        printf %s "$hb_text" >"$hb_dir/$hb_batch" && return
    # shellcheck disable=SC3013
    [ "$hb_dir/script.$hb_try" -ef "$hb_dir/$hb_batch" ] || ln -f "$hb_dir/script.$hb_try" "$hb_dir/$hb_batch"
} 2>/dev/null

# shellcheck disable=SC2317 # hb_insist calls it
hb_is_submitted() {
    while IFS= read -r hb_line; do
        [ "$hb_line" != "${hb_dir##*/} end" ] || return 0
    done <"$hb_dir/try.$hb_try"
    return 1
}

# Whether this shell was started with INT ignored, or cannot tell.
hb_ignores_int() {
    # shellcheck disable=SC3045 # Only bash gets here.
    read -r -d '' hb_line </proc/self/status
    case $hb_line in *SigIgn:????????????????[014589cd]*) return 1 ;; esac
}

hb_stopped=0
hb_insist 600 hb_begin || exit "$hb_refused"
hb_script_is_whole || hb_finish "$hb_refused" script
# shellcheck disable=SC3013 # every shell has -ef, and a needless cd would change the script's OLDPWD
[ . -ef "$hb_workdir" ] && [ "$PWD" = "$hb_workdir" ] || cd "$hb_workdir" || hb_finish "$hb_refused" workdir
hb_open "$hb_stdout" || hb_finish "$hb_refused" stdout
hb_open "$hb_stderr" || hb_finish "$hb_refused" stderr
[ -r "$hb_stdin" ] || hb_finish "$hb_refused" stdin
case $hb_interpreter in /*) ;; *) hb_interpreter=$(command -v "$hb_interpreter") ;; esac
[ ! -x "$hb_interpreter" ] || [ -d "$hb_interpreter" ] && hb_finish "$hb_refused" interpreter
[ -x "$hb_dir/script.$hb_try" ] || chmod u+x "$hb_dir/script.$hb_try"
# The scheduler has its own copy of the batch script, and shows this path to a job that asks where it came from.
# Until it has finished, a site's submit command may read that file again, and it must not find a script
# that runs without the run lock. Only a script that may ask for its path waits for the submit result.
case $hb_batch in kept.*) hb_wait=60 ;; *) hb_wait=0 ;; esac
hb_insist "$hb_wait" hb_is_submitted && hb_replace_batch_script
# From here on, whatever the shell prints is about its own helper processes, and must not be taken for the
# scheduler's messages.
exec 2>/dev/null

# A shell starts background commands with INT and QUIT ignored. bash 5 can undo that itself, unless it too was
# started with them ignored. In every other case, `env --default-signal` has to undo it.
hb_env=
# shellcheck disable=SC3028
if [ "${BASH_VERSINFO:-0}" -lt 5 ] || hb_ignores_int; then
    /usr/bin/env --default-signal=INT true && hb_env='/usr/bin/env --default-signal=INT,QUIT'
fi

# Schedulers send some signals to this shell alone and others to every process of the job. The script must get
# each signal once, so an idle `sleep`, the bystander, shows which kind it was: if it has died, the script has
# had the signal already.
hb_new_bystander() {
    # shellcheck disable=SC2086,SC3045
    (trap - INT QUIT; ulimit -c 0; exec $hb_env sleep 2147483647) </dev/null >/dev/null 2>&1 &
    hb_bystander=$!
}

# The script runs in the foreground of a subshell, the keeper, because no signal interrupts that wait. This
# shell's own `wait` will not do: bash loses the status of a child that ends just as a signal comes. The
# keeper writes to the report file the script's pid, the shell's message if a signal killed it, `continued`
# if a CONT has come, and the script's status.
hb_keep() {
    trap - INT QUIT
    trap : HUP INT QUIT USR1 USR2 ALRM TERM XCPU VTALRM
    trap 'hb_continued=1' CONT
    command exec 2>>"$hb_report"
    (
        # shellcheck disable=SC3028
        if [ -n "${BASHPID-}" ]; then echo "pid $BASHPID"; else /bin/sh -c 'echo "pid $PPID"'; fi >&2 2>/dev/null
        exec <"$hb_stdin" >>"$hb_stdout" 2>>"$hb_stderr"
        hb_exec
    )
    hb_code=$?
    [ "$hb_continued" = 0 ] || echo continued >&2
    echo "$hb_code" >&2
    exit "$hb_code"
}

# Whether the keeper has been started. A trap can run between its start and the next line.
hb_begun() {
    [ "$!" = "$hb_bystander" ] || hb_keeper=${hb_keeper:-$!}
    [ -n "$hb_keeper" ]
}

# hb_send SIGNAL: to the script, once it is there.
hb_send() {
    until { read -r hb_word hb_pid <"$hb_report"; } 2>/dev/null && [ "$hb_word" = pid ]; do
        kill -0 "$hb_keeper" 2>/dev/null || return
        sleep 0.2 2>/dev/null
    done
    kill -s "$1" "$hb_pid" 2>/dev/null
}

# shellcheck disable=SC2317 # traps call it
hb_pass_on() {
    case $1 in HUP | INT | QUIT | TERM | XCPU) hb_stopped=1 ;; esac
    hb_begun || hb_finish "$((128 + $2))" killed
    hb_signalled="$hb_signalled $((128 + $2)) "
    # The signal gets 0.2 seconds to reach the bystander, but once the script has ended nothing is left to pass
    # on. The pauses start short, because Slurm checks whether a cancelled job has ended during the first 0.17
    # seconds, and then not for another half a second.
    for hb_pause in 0.02 0.04 0.14; do
        kill -0 "$hb_keeper" 2>/dev/null || return
        sleep "$hb_pause" 2>/dev/null
    done
    if kill -0 "$hb_bystander" 2>/dev/null; then
        hb_send "$1"
    else
        hb_new_bystander
    fi
}

# For schedulers that cannot signal a script, the broker appends names of signals to a file.
hb_watch_for_signals() {
    trap '' HUP TERM USR1 USR2 ALRM XCPU
    hb_sent=0
    while sleep 1 && kill -0 "$hb_keeper"; do
        hb_line=0
        while read -r hb_name; do
            hb_line=$((hb_line + 1))
            [ "$hb_line" -le "$hb_sent" ] || { hb_send "$hb_name"; hb_sent=$hb_line; }
        done <"$hb_signals"
    done
}

hb_keeper='' hb_signalled='' hb_watcher='' hb_continued=0
trap 'kill -s KILL $hb_bystander $hb_watcher 2>/dev/null' EXIT
hb_new_bystander
for hb_signal in HUP:1 INT:2 QUIT:3 USR1:10 USR2:12 ALRM:14 TERM:15 XCPU:24; do
    # shellcheck disable=SC2064
    trap "hb_pass_on ${hb_signal%:*} ${hb_signal#*:}" "${hb_signal%:*}"
done
trap 'hb_begun && hb_send URG' URG
# KILL cannot be passed on, and Slurm takes it for a cancel, so this signal stands in for it.
trap 'hb_begun || hb_finish 137 killed; hb_signalled="$hb_signalled 137 "; hb_send KILL' VTALRM
# CONT must have no trap until the keeper has ended. If two trapped signals reach bash together while it is
# in `wait`, it loses the one with the lower number, and Slurm sends CONT just before TERM.
hb_keep &
hb_begun
if [ -n "$hb_by_file" ]; then
    hb_watch_for_signals </dev/null >/dev/null 2>&1 &
    hb_watcher=$!
fi

# This status is used if the keeper left no report. An interrupted `wait` never gives 0, so it cannot pass for
# success.
while :; do
    wait "$hb_keeper"
    hb_code=$?
    kill -0 "$hb_keeper" 2>/dev/null || break
done
trap 'hb_continued=1' CONT

hb_remark='' hb_reported=''
while read -r hb_line; do
    case $hb_line in
    '' | pid\ *) ;;
    continued) hb_continued=1 ;;
    *[!0-9]*) hb_remark=1 ;;
    *) hb_code=$hb_line hb_reported=1 ;;
    esac
done <"$hb_report"
[ -n "$hb_reported" ] || hb_continued=1 # Without a report, a CONT cannot be ruled out.

# A scheduler may stop a job's processes one by one, and this one last. The script may therefore exit, even
# with status 0, before this shell gets the signal. Its exit counts as a normal one only if no signal follows.
# Slurm sends CONT to every process before it sends TERM to any, so the wait is longer after a CONT. With such
# a scheduler, a short job that has had none does not wait. At a time limit the job's steps are stopped before
# CONT arrives, but no time limit is as short as 30 seconds.
hb_read_clock
hb_waited=0 hb_least_wait=1
[ "$((hb_now - hb_began))" -lt 30 ] && hb_is_warned && hb_least_wait=0
while [ "$hb_stopped" = 0 ] && [ "$hb_waited" -lt "$((hb_continued ? 15 : hb_least_wait))" ]; do
    sleep 0.2 2>/dev/null
    hb_waited=$((hb_waited + 1))
done

# `exit 137` and death by signal 9 give the same status, but the shell prints a message only for the second.
hb_how=exited
[ "$hb_code" -gt 128 ] && [ -n "$hb_remark" ] && hb_how=killed
case $hb_signalled in *" $hb_code "*) hb_how=killed ;; esac
# The script never began. If the job was stopped meanwhile, that is the cause, but it must not pass for success.
if [ -s "$hb_failure" ]; then
    [ "$hb_stopped" = 1 ] || hb_finish "$hb_refused" software
    [ "$hb_code" != 0 ] || hb_code=$hb_refused
fi
hb_finish "$hb_code" "$hb_how"
