# shellcheck shell=sh disable=SC2015,SC2034,SC2119,SC2120,SC2154,SC2317,SC3040,SC3045
# The script of a pool's allocation. It starts the jobs that its feed names, and logs their starts and exits.
# pools.py puts the settings above this text, and feed.sh describes the files.
#
#   dispatcher   this shell. It alone reads the feed, takes locks and writes the log.
#   worker       a subshell for each job that runs at the same time (not an `hpc-broker worker`). It is used
#                again, so a job costs one fork.
#   ticker       wakes the dispatcher 20 times a second, and ends all the rest if the dispatcher is killed.
#
# Each of these, and each job, has a process group of its own. They talk through pipes in $hb_tmp, on the node.
# Times are in hundredths of a second. A job inherits this shell's environment, so every name starts with hb_.

# A scheduler may stop a job's processes one by one, and the dispatcher last. A script may therefore exit,
# even with status 0, before the dispatcher gets the signal. So an exit is logged only after this delay,
# together with whether the signal has come. As in wrapper.sh, a short job need not wait if the scheduler is
# known to send CONT first.
hb_settle=20 hb_short=0
! hb_is_warned || hb_short=3000
# The time from TERM to KILL.
hb_grace=1000
hb_signals='HUP INT QUIT TERM XCPU USR1 USR2 ALRM'

hb_clock() {
    read -r hb_now _ </proc/uptime
    hb_now=${hb_now%.*}${hb_now#*.}
}

# hb_helper FUNCTION ARGUMENT...: start it in the background. Only bash can make a process group without a
# terminal, so other shells read this script again under `setsid`.
hb_helper() {
    if [ -n "${BASH_VERSION-}" ]; then
        set -m
        { exec 3<&- 4<&- && "$@"; } &
        set +m
    else
        # shellcheck disable=SC2086
        setsid $hb_default_signals /bin/sh "$0" "$hb_tmp" "$hb_bash" "$hb_gpu_variables" "$@" 3<&- 4<&- &
    fi
}

# hb_enlist FILE: leave this process's id for hb_clear, and leave if that has already begun.
hb_enlist() {
    # shellcheck disable=SC3028 # Without bash, this is a shell of its own and not a subshell.
    printf '%-10s\n' "${BASHPID:-$$}" 1<>"$hb_tmp/pid.$1" && [ -p "$hb_tmp/events" ] || exit 97
}

# hb_sweep LATEST RUNNING: kill what ended jobs have left outside their process groups, and report the memory
# of the others. Jobs are numbered as they start, and those after LATEST are too new to judge.
hb_sweep() {
    LC_ALL=C grep -sz "^HPC_POOL_RUN=$hb_pool\." /proc/[0-9]*/environ /dev/null | tr '\0' '\n' |
        awk -F '[/.]' -v latest="$1" -v running="$2" '
            !index(running, " " $(NF - 1) " ") { if ($(NF - 1) <= latest + 0) print "stray", $3; next }
            { file = "/proc/" $3 "/status"
              while ((getline line <file) > 0) if (sub(/^VmRSS:/, "", line)) used[$(NF - 1) " " $NF] += line
              close(file) }
            END { for (job in used) printf "memory %s %.0f\n", job, used[job] }' |
        while read -r hb_kind hb_rest; do
            # A job that a pooled job has submitted to this node has the variable too, but another id.
            if [ "$hb_kind" = memory ]; then
                echo "memory $hb_rest" >&5
            elif grep -qszxF "$hb_own_id" "/proc/$hb_rest/environ"; then
                kill -s KILL "$hb_rest"
            fi
        done
} 2>/dev/null

hb_clear() {
    rm -f "$hb_tmp/events"
    for hb_file in "$hb_tmp"/pid.*; do
        read -r hb_pid <"$hb_file" && [ -n "$hb_pid" ] && kill -s KILL -- "-$hb_pid"
    done
    hb_sweep 999999999 ''
    rm -rf "$hb_tmp"
} 2>/dev/null

# The write fails once the dispatcher, which is the pipe's only reader, is gone.
hb_ticker() {
    # shellcheck disable=SC2086
    trap '' $hb_signals PIPE
    exec 6<>"$hb_tmp/silence" 2>/dev/null
    while echo tick >&5; do
        if [ -n "${BASH_VERSION-}" ]; then read -r -t 0.05 _ <&6; else sleep 0.05; fi
    done
    hb_clear
}

# The bystander only sleeps. If the scheduler's signal has killed it, that signal went to every process, so
# the jobs have had it too and the dispatcher must not send it to them again.
hb_bystander() {
    hb_enlist bystander
    ulimit -c 0
    exec sleep 2147483647 5>&-
}

# hb_refuse WHY: the script cannot begin.
hb_refuse() {
    echo "refused $hb_slot $1" >&5
    exit 97
}

hb_open() {
    [ -z "$hb_umask$hb_append" ] && true >|"$1" && return
    [ -d "${1%/*}/" ] || mkdir -p -- "${1%/*}"
    [ -z "$hb_umask" ] || (umask "$hb_umask" && true >>"$1") || return
    if [ -z "$hb_append" ]; then true >|"$1"; else true >>"$1"; fi
}

# This file is a second lock, which holds even if a job were offered again after it had started. So only the
# process that made it may write to it again.
hb_write_run() {
    {
        hb_made=1
        set +C
        printf '1\n%s\n%s\n' "$hb_stdout" "$hb_stderr"
    } >"$hb_dir/run$hb_task"
}

# hb_job SLOT NUMBER UID SUFFIX LAUNCH CPUS GPUS: become the job's script.
hb_job() {
    hb_slot=$1 hb_dir=$hb_spool/jobs/$3 hb_task=$4 hb_fed_index=${4#.} hb_try=$5 hb_start=1 hb_env=
    exec 2>/dev/null 6<&-
    # shellcheck disable=SC2086
    trap - $hb_signals
    hb_enlist "job.$1"
    export HPC_POOL_RUN="$hb_pool.$2.$1"
    hb_count_cpus "$6"
    for hb_name in $hb_gpu_variables; do export "$hb_name=$7"; done
    # shellcheck source=/dev/null
    [ -r "$hb_dir/launch.$hb_try" ] && . "$hb_dir/launch.$hb_try"
    [ -n "${hb_whole-}" ] || hb_refuse script
    hb_result=$hb_dir/value$hb_task.1 hb_failure=$hb_dir/failure$hb_task.1
    hb_made='' hb_waited=0
    set -C
    until hb_write_run; do
        # The spool has no room, unless the file is somebody else's.
        [ -n "$hb_made" ] || [ ! -e "$hb_dir/run$hb_task" ] || hb_refuse run
        [ $((hb_waited += 1)) -le 600 ] && sleep 1 && [ ! -e "$hb_dir/closed" ] || hb_refuse run
    done
    set +m
    cd "$hb_workdir" || { mkdir -p -- "$hb_workdir" && cd "$hb_workdir"; } || hb_refuse workdir
    hb_open "$hb_stdout" || hb_refuse stdout
    hb_open "$hb_stderr" || hb_refuse stderr
    [ -r "$hb_stdin" ] || hb_refuse stdin
    case $hb_interpreter in
    /*) ;;
    bash) hb_interpreter=$hb_bash ;;
    *) hb_interpreter=$(command -v "$hb_interpreter") ;;
    esac
    [ -x "$hb_interpreter" ] && [ ! -d "$hb_interpreter" ] || hb_refuse interpreter
    exec <"$hb_stdin" >>"$hb_stdout" 2>>"$hb_stderr" 5>&-
    hb_exec
}

# hb_worker SLOT NUMBER KEY LAUNCH CPUS [GPUS]: run this job, and then each that is sent to the slot.
# A job runs in the foreground, because only then does every shell say that a signal killed it.
hb_worker() {
    hb_slot=$1 hb_number=$2 hb_key=$3 hb_try=$4 hb_job_cpus=$5 hb_devices=${6-} hb_user=0 hb_system=0
    # shellcheck disable=SC2086
    trap '' $hb_signals
    hb_enlist "worker.$1"
    exec 6<>"$hb_tmp/in.$1" 2>>"$hb_tmp/remark.$1"
    [ -z "${BASH_VERSION-}" ] || set -m
    while :; do
        hb_uid=${hb_key%%_*} hb_task=${hb_key#*_}
        hb_task=${hb_task%_*}
        set -- "$hb_slot" "$hb_number" "$hb_uid" "${hb_task:+.$hb_task}" "$hb_try" "$hb_job_cpus" "$hb_devices"
        if [ -n "${BASH_VERSION-}" ]; then
            (hb_job "$@")
        else
            # shellcheck disable=SC2086
            (trap - $hb_signals && exec setsid /bin/sh "$0" "$hb_tmp" "$hb_bash" "$hb_gpu_variables" hb_job "$@")
        fi
        hb_code=$? hb_how=exited hb_files=0
        hb_signal_job KILL -
        printf '%10s\n' '' 1<>"$hb_tmp/pid.job.$hb_slot"
        if [ -s "$hb_tmp/remark.$hb_slot" ]; then
            [ "$hb_code" -le 128 ] || hb_how=killed
            true >|"$hb_tmp/remark.$hb_slot"
        fi
        [ ! -s "$hb_spool/jobs/$hb_uid/value$4.1" ] || hb_files=1
        [ ! -s "$hb_spool/jobs/$hb_uid/failure$4.1" ] || hb_how=software
        hb_user_before=$hb_user hb_system_before=$hb_system
        read -r _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ hb_user hb_system _ </proc/self/stat
        echo "exit $hb_slot $hb_code $hb_how $hb_files,$((hb_user - hb_user_before)),$((hb_system - hb_system_before))" >&5
        read -r hb_number hb_key hb_try hb_job_cpus hb_devices <&6 || exit
    done
}

# hb_signal_job SIGNAL [-]: to the script in $hb_slot, or with `-` to its group. It fails if that has not begun.
hb_signal_job() {
    read -r hb_pid <"$hb_tmp/pid.job.$hb_slot" && [ -n "$hb_pid" ] || return
    kill -s "$1" -- "${2-}$hb_pid" || true
} 2>/dev/null

hb_log() {
    hb_out="$hb_out
$* ."
}

# Each line begins with a newline, so that one which a full disk cut short spoils no other. Over NFS only
# closing the file tells that it did not fit, and `cat` checks that. No job starts while the log is behind.
hb_write_log() {
    [ -n "$hb_out" ] || return 0
    hb_unlogged=1
    printf '%s\n' "$hb_out" | cat >>"$hb_folder/log" && hb_out='' hb_unlogged=''
} 2>/dev/null

# hb_lock KEY: take the lock, or set $hb_cause. That stays empty if this runner had the lock before.
hb_lock() {
    hb_dir=$hb_spool/jobs/${1%%_*} hb_task=${1#*_} hb_made=
    hb_task=${hb_task%_*}
    hb_task=${hb_task:+.$hb_task}
    hb_file=$hb_dir/lock$hb_task.${1##*_}
    if { hb_made=1 && echo "$hb_pool"; } >"$hb_file"; then
        # Packing a folder removes its locks, so winning the lock does not prove that the job is new.
        [ -e "$hb_dir/closed" ] || [ -e "$hb_dir/closed$hb_task" ] || return 0
        hb_cause=closed
    elif [ -n "$hb_made" ] || [ ! -e "$hb_file" ]; then
        hb_cause=spool
        [ -d "$hb_dir" ] || hb_cause=closed
    else
        read -r hb_holder <"$hb_file" && [ "$hb_holder" = "$hb_pool" ] || hb_cause=locked
    fi
    [ -z "$hb_made" ] || rm -f "$hb_file"
    return 1
} 2>/dev/null

# hb_hand_over KEY LAUNCH CPUS MEMORY GPUS WALLTIME
hb_hand_over() {
    hb_free_cpus=$((hb_free_cpus - $3)) hb_free_memory=$((hb_free_memory - $4)) hb_free_gpus=$((hb_free_gpus - $5))
    hb_number=$((hb_number + 1)) hb_running=$((hb_running + 1)) hb_devices='' hb_count=$5
    while [ "$hb_count" -gt 0 ]; do
        hb_devices=$hb_devices${hb_devices:+,}${hb_free_devices%%,*} hb_free_devices=${hb_free_devices#*,}
        hb_count=$((hb_count - 1))
    done
    hb_log started "$1" "$((hb_now + hb_boot))"
    hb_slot=
    while [ -n "$hb_idle_slots" ] && [ -z "$hb_slot" ]; do
        hb_slot=${hb_idle_slots%% *} hb_idle_slots=${hb_idle_slots#* }
        eval "kill -0 \$hb_worker$hb_slot" 2>/dev/null || hb_slot=
    done
    if [ -n "$hb_slot" ]; then
        echo "$hb_number $1 $2 $3 $hb_devices" 1<>"$hb_tmp/in.$hb_slot"
    else
        hb_slot=$((hb_slots += 1))
        mkfifo "$hb_tmp/in.$hb_slot"
        hb_helper hb_worker "$hb_slot" "$hb_number" "$1" "$2" "$3" "$hb_devices"
        eval "hb_worker$hb_slot=$!"
    fi
    eval "hb_job$hb_slot=\"\$1 \$hb_number \$3 \$4 \$5 $((hb_now - hb_paused)) \$6 \$hb_devices\"
        hb_why$hb_slot= hb_refused$hb_slot= hb_sent$hb_slot= hb_peak$hb_slot= hb_slot_of$1=$hb_slot"
}

# Jobs start strictly in the order of the feed, so small ones cannot starve a large one.
hb_start_jobs() {
    while [ "$hb_first" -lt "$hb_next" ] && [ -z "$hb_left$hb_stopped$hb_unlogged" ]; do
        eval "hb_key=\$hb_queue$hb_first"
        eval "set -- \${hb_entry$hb_key-}"
        hb_cause=
        if [ $# = 0 ]; then
            : # It has been taken back.
        elif [ $(($2 > hb_cpus || $3 > hb_memory || $4 > hb_gpus)) = 1 ]; then
            hb_cause=size
        elif [ $((hb_now - hb_paused + $5 * 100)) -gt "$hb_deadline" ]; then
            hb_cause='time'
        elif [ $(($2 > hb_free_cpus || $3 > hb_free_memory || $4 > hb_free_gpus)) = 1 ]; then
            return
        elif hb_lock "$hb_key"; then
            hb_hand_over "$hb_key" "$@"
        fi
        [ -z "$hb_cause" ] || hb_log declined "$hb_key" "$hb_cause"
        unset "hb_queue$hb_first" "hb_entry$hb_key"
        hb_first=$((hb_first + 1))
    done
}

# hb_finish CODE HOW FIGURES: free what the job in $hb_slot held, and keep its exit until it has settled.
hb_finish() {
    eval "set -- \"\$@\" \$hb_job$hb_slot
        hb_why=\$hb_why$hb_slot hb_how=\${hb_refused$hb_slot:-\$2} hb_sent=\$hb_sent$hb_slot
        hb_peak=\$hb_peak$hb_slot hb_job$hb_slot="
    [ $# -gt 3 ] || return
    # Shells do not mention a death by INT.
    case $1.$hb_how$hb_sent in 130.exitedINT) hb_how=killed ;; esac
    unset "hb_slot_of$4"
    hb_free_cpus=$((hb_free_cpus + $6)) hb_free_memory=$((hb_free_memory + $7)) hb_free_gpus=$((hb_free_gpus + $8))
    hb_free_devices=$hb_free_devices${11:+${11},} hb_running=$((hb_running - 1))
    hb_busy_at=$hb_now
    [ $((hb_now - $9)) -lt "$hb_short" ] || hb_settled_at=$((hb_now + hb_settle))
    hb_exits="$hb_exits $4,$((hb_now + hb_boot)),$1,$hb_how,$hb_why,$3,$((hb_now - hb_paused - $9)),$6,$7,$8,$hb_peak"
}

hb_log_settled_exits() {
    if [ -n "$hb_exits" ]; then
        eval "hb_batch$hb_new_batch=\$hb_exits hb_due$hb_new_batch=$hb_settled_at"
        hb_exits='' hb_new_batch=$((hb_new_batch + 1))
    fi
    while [ "$hb_old_batch" -lt "$hb_new_batch" ]; do
        eval "hb_batch=\$hb_batch$hb_old_batch hb_due=\$hb_due$hb_old_batch"
        [ -n "$hb_stopped" ] || [ $((hb_now >= hb_due && hb_now >= hb_wary_until && !${hb_continued:-0})) = 1 ] || return
        hb_log "exits ${hb_stopped:-0}$hb_batch"
        unset "hb_batch$hb_old_batch" "hb_due$hb_old_batch"
        hb_old_batch=$((hb_old_batch + 1))
    done
}

# hb_send SIGNAL [-]: signal the job in $hb_slot as soon as it has begun.
hb_send() {
    eval "set -- \"\$1\" \"\${2-}\" \$hb_job$hb_slot"
    hb_unsent="$hb_unsent $3:$1:$2"
}

hb_send_signals() {
    # shellcheck disable=SC2086
    set -- $hb_unsent
    hb_unsent=
    for hb_one; do
        eval "hb_slot=\${hb_slot_of${hb_one%%:*}-}"
        [ -n "$hb_slot" ] || continue
        hb_name=${hb_one#*:}
        [ "$hb_name" != INT: ] || eval "hb_sent$hb_slot=INT"
        hb_signal_job "${hb_name%:*}" "${hb_name#*:}" || hb_unsent="$hb_unsent $hb_one"
    done
}

# hb_stop_job WHY
hb_stop_job() {
    eval "[ -z \"\$hb_why$hb_slot\" ] && hb_why$hb_slot=\$1 hb_kill_at$hb_slot=$((hb_now + hb_grace))" || return
    hb_send TERM -
    hb_send CONT -
}

# hb_obey KIND [KEY ARGUMENT...]: a line of the feed.
hb_obey() {
    if [ "$1" = job ]; then
        eval "[ -z \"\${hb_entry$2-}\${hb_slot_of$2-}\" ] && hb_queue$hb_next=$2 hb_entry$2='$3 $4 $5 $6 $7'" &&
            hb_next=$((hb_next + 1))
        return
    fi
    eval "hb_slot=\${hb_slot_of${2-}-}"
    case $1 in
    drop) unset "hb_entry$2" ;;
    cancel) if [ -n "$hb_slot" ]; then hb_stop_job cancel; else unset "hb_entry$2"; fi ;;
    signal)
        eval "[ -z \"\${hb_signal$3_$2-}\" ] && hb_signal$3_$2=1" || return
        case ${hb_slot:+$4} in '') ;; KILL | STOP | CONT) hb_send "$4" - ;; *) hb_send "$4" ;; esac
        hb_log signalled "$2" "$3" "$((${hb_slot:-0} > 0))"
        ;;
    leave) hb_leave ;;
    esac
}

# Opening the file again is what makes NFS show new data, also to the descriptor that stays open. A line starts
# with its length. One that is too short was either cut off for good, or has a hole that NFS has yet to fill,
# so it is read once more after a second.
hb_read_feed() {
    true 2>/dev/null <"$hb_folder/feed" && [ "$hb_now" -ge "$hb_reread_at" ] || return
    while :; do
        IFS= read -r hb_line <&3 || { hb_part=$hb_part$hb_line && return; }
        hb_line=$hb_part$hb_line hb_part=
        hb_rest=${hb_line#* }
        if [ "${hb_line%% *}" = "${#hb_rest}" ] && [ "$hb_rest" != "$hb_line" ]; then
            # shellcheck disable=SC2086
            hb_obey $hb_rest
        elif [ -n "$hb_line" ] && [ "$hb_damaged" != "$hb_offset" ]; then
            hb_damaged=$hb_offset hb_reread_at=$((hb_now + 100))
            command exec 3<"$hb_folder/feed" && dd bs=1 skip="$hb_offset" count=0 <&3 2>/dev/null
            return
        fi
        hb_offset=$((hb_offset + ${#hb_line} + 1))
    done
}

hb_leave() {
    [ -n "$hb_left" ] || hb_log left "$((hb_now + hb_boot))" "${hb_stopped:-0}"
    hb_left=1
}

hb_check_jobs() {
    hb_slot=0 hb_numbers=' '
    while [ $((hb_slot += 1)) -le "$hb_slots" ]; do
        eval "set -- \$hb_job$hb_slot; hb_why=\$hb_why$hb_slot hb_worker=\$hb_worker$hb_slot"
        [ $# -gt 0 ] || continue
        hb_numbers="$hb_numbers$2 "
        if ! kill -0 "$hb_worker" 2>/dev/null; then
            hb_signal_job KILL -
            rm -f "$hb_tmp/pid.job.$hb_slot" "$hb_tmp/pid.worker.$hb_slot"
            hb_finish 137 killed 0,0,0
            continue
        elif [ -n "$hb_why" ]; then
            eval "[ $hb_now -lt \$hb_kill_at$hb_slot ]" || hb_send KILL -
        elif [ $((hb_now - hb_paused - $6)) -ge $(($7 * 100)) ]; then
            hb_stop_job time_limit
        fi
        [ -z "$hb_passing_on" ] || [ -n "$hb_why" ] || hb_send TERM -
    done
    hb_passing_on=
    [ "$hb_busy_at" -ge "$hb_swept_at" ] && [ $((hb_now - hb_swept_at)) -ge 200 ] || return
    [ -z "$hb_sweeper" ] || ! kill -0 "$hb_sweeper" 2>/dev/null || return
    { exec 3<&- 4<&- && hb_sweep "$hb_number" "$hb_numbers"; } &
    hb_sweeper=$! hb_swept_at=$hb_now
}

hb_tick() {
    # Slurm sends CONT to every process before it sends TERM to any. CONT also ends a suspension, whose time
    # counts towards no walltime.
    if [ -n "$hb_continued" ]; then
        hb_continued='' hb_wary_until=$((hb_now + 300)) hb_paused=$((hb_paused + hb_now - hb_ticked_at))
    fi
    hb_ticked_at=$hb_now
    hb_read_feed
    hb_start_jobs
    [ "$hb_running" = 0 ] && [ "$hb_first" = "$hb_next" ] || hb_busy_at=$hb_now
    [ -z "$hb_stopped" ] && [ $((hb_now - hb_busy_at)) -lt "$hb_idle_timeout" ] &&
        [ $((hb_now - hb_paused)) -lt "$hb_deadline" ] || hb_leave
    if [ -n "$hb_stopped" ] && [ -n "$hb_bystander" ] && [ "$hb_now" -ge $((${hb_stopped_at:=$hb_now} + hb_settle)) ]; then
        ! kill -0 "$hb_bystander" 2>/dev/null || hb_passing_on=1 hb_checked_at=0
        hb_bystander=
    fi
    if [ $((hb_now - hb_checked_at)) -ge 100 ]; then
        hb_checked_at=$hb_now
        hb_check_jobs
    fi
    [ -z "$hb_unsent" ] || hb_send_signals
    hb_log_settled_exits
    hb_write_log
}

# The scheduler names the allocation's GPUs in one of these variables. If it does not, they count from 0.
hb_find_gpus() {
    hb_gpu_variables='' hb_free_devices=''
    [ "$hb_gpus" -gt 0 ] || return
    for hb_name in ZE_AFFINITY_MASK GPU_DEVICE_ORDINAL ROCR_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES; do
        eval "hb_value=\${$hb_name-}"
        [ -z "$hb_value" ] || hb_gpu_variables="$hb_gpu_variables $hb_name" hb_free_devices=$hb_value,
    done
    [ -n "$hb_gpu_variables" ] || hb_gpu_variables=CUDA_VISIBLE_DEVICES hb_free_devices=$(seq -s , 0 $((hb_gpus - 1))),
    hb_value=$(printf %s "$hb_free_devices" | tr -cd ,)
    [ "${#hb_value}" -ge "$hb_gpus" ] || hb_gpus=${#hb_value}
}

hb_dispatch() {
    set -C
    mkdir -p "$hb_folder" && true >>"$hb_folder/feed" && true >>"$hb_folder/log" || exit 97
    # After a requeue nobody could tell the jobs of the two starts apart, so the second leaves at once.
    true 2>/dev/null >"$hb_folder/began" || { [ -e "$hb_folder/began" ] && exit 0; } || exit 97
    hb_tmp=$(mktemp -d 2>/dev/null || mktemp -d "$hb_folder/tmp.XXXXXX") || exit 97
    mkfifo "$hb_tmp/events" "$hb_tmp/silence" || exit 97
    # shellcheck disable=SC2094
    exec 3<"$hb_folder/feed" 4<>"$hb_tmp/events" 5>>"$hb_tmp/events" </dev/null
    # A shell starts background commands with INT and QUIT ignored, which jobs must not inherit.
    hb_default_signals='/usr/bin/env --default-signal=INT,QUIT'
    $hb_default_signals true 2>/dev/null || hb_default_signals=
    hb_helper hb_ticker
    hb_ticker=$!
    hb_helper hb_bystander
    hb_bystander=$!
    hb_stopped='' hb_continued='' hb_left='' hb_out='' hb_unlogged='' hb_exits='' hb_unsent='' hb_part=''
    hb_idle_slots='' hb_damaged='' hb_sweeper='' hb_passing_on=''
    hb_first=0 hb_next=0 hb_old_batch=0 hb_new_batch=0 hb_slots=0 hb_number=0 hb_running=0 hb_offset=0
    hb_paused=0 hb_settled_at=0 hb_wary_until=0 hb_reread_at=0 hb_checked_at=0
    hb_free_cpus=$hb_cpus hb_free_memory=$hb_memory hb_free_gpus=$hb_gpus
    hb_boot=$(date +%s%2N)
    [ "${#hb_boot}" = 12 ] || hb_boot=$(date +%s)00
    hb_clock
    hb_boot=$((hb_boot - hb_now)) hb_deadline=$((hb_now + hb_time)) hb_busy_at=$hb_now hb_ticked_at=$hb_now
    hb_swept_at=$((hb_now - 100))
    hb_log began "$((hb_now + hb_boot))" "$((hb_deadline + hb_boot))" "$(uname -n)"
    # The traps come after the last command substitution, during which bash 5.2 could lose a signal.
    trap 'hb_stopped=1' HUP INT QUIT TERM XCPU
    trap : USR1 USR2 ALRM
    trap 'hb_continued=1' CONT
    while :; do
        read -r hb_kind hb_slot hb_a hb_b hb_c <&4 || continue
        hb_clock
        case $hb_kind in
        exit)
            hb_finish "$hb_a" "$hb_b" "$hb_c" && hb_idle_slots="$hb_slot $hb_idle_slots"
            hb_start_jobs
            ;;
        refused) eval "hb_refused$hb_slot=\$hb_a" ;;
        memory)
            eval "set -- \$hb_job$hb_a"
            [ "${2-}" != "$hb_slot" ] || eval "[ \"\${hb_peak$hb_a:-0}\" -ge $hb_b ] || hb_peak$hb_a=$hb_b"
            ;;
        tick)
            hb_tick
            [ -z "$hb_left" ] || [ "$hb_running" != 0 ] || [ "$hb_old_batch" != "$hb_new_batch" ] ||
                [ -n "$hb_out" ] || break
            ;;
        esac
    done
    exec 2>/dev/null
    hb_clear
    kill -s KILL -- "-$hb_ticker"
    [ -z "$hb_stopped" ] || exit 143
}

[ -z "${BASH_VERSION-}" ] || set -o posix
# bash handles text much faster in this locale. The variable is not exported, so jobs keep their own.
: "${LC_ALL=C}"
if [ $# = 0 ]; then
    hb_folder=$hb_spool/pools/$hb_pool hb_bash=$(command -v bash)
    hb_find_gpus
    hb_dispatch
else
    hb_tmp=$1 hb_bash=$2 hb_gpu_variables=$3
    shift 3
    "$@"
fi
