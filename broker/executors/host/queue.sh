# shellcheck shell=bash disable=SC2154,SC2015
# A batch queue for one machine. Usage: queue list | cancel ID[.INDEX]... | hold ID... | release ID...
#
# The broker installs this script in the site's spool, without its comments, and below a line that sets
# $max_cpus, $all_gpus and $locks. There is no daemon. The script runs in three roles:
#
# - A command, such as `submit` or `list`, changes or prints the files below and exits.
# - The dispatcher runs in the background for as long as jobs wait, and starts those that fit.
# - A supervisor runs beside each task. It enforces the time limit and cancels, and records the end.
#
# A plain job is treated as an array with one task, number 0. All state is in these files, beside the script:
#
#   ID                 a link to the job's folder, which is removed when its last task has ended
#   ID/spec            one line with what the job asks for, in the order in which `load` reads it
#   ID/next            the number of the first task that has not been started
#   ID/env, ID/batch   the login's environment at submission, and the batch script
#   ID/result.INDEX    the task's exit status and CPU times, until they have been copied to the log
#   ID/log             a line for each task that has ended
#   ID/held            exists while the job is held
#   ID/cancel[.INDEX]  exists once the job, or that task, has been cancelled
#   running/ID.INDEX   when the task started, and the identity of its supervisor
#   last               the last job id that was given out
#
# Logins that share the machine tell each other what they use through claims. A claim is an empty file named
# $locks/TASK,CPUS,MEBIBYTES,GPUS. It counts only while it is locked, so it lapses when its task dies.
#
# Locks are held on these file descriptors:
#
#   5   the directory $locks, while a dispatcher counts the free resources and takes some
#   6   a task's claim
#   7   the file `dispatcher`, so that only one dispatcher runs
#   8   the file `lock`, which guards all the files above
#
# A number is overwritten in place with `1<>`, because truncating its file on a full disk would lose it.
# The exit status is 64 for a refusal, 69 if the host is not set up, and 75 if the spool cannot be written.
shopt -s nullglob
export LC_ALL=C
self=$(readlink -f "$0") && cd "${self%/*}" || exit
boot=$(cat /proc/sys/kernel/random/boot_id) && read -r _ max_memory _ </proc/meminfo || exit
max_memory=$((max_memory / 1024)) max_cpus=${max_cpus:-$(OMP_NUM_THREADS='' OMP_THREAD_LIMIT='' nproc)}

# fail STATUS MESSAGE
fail() { echo "$2" >&2; exit "$1"; }
lock() { exec 8>>lock && flock 8; }
unlock() { exec 8>&-; }
# load ID: read the job's files into variables, which most other functions use.
load() { read -r tag submitted count throttle start_at cpus memory gpus walltime <"$1/spec" && read -r next <"$1/next"; }
# Succeed if the loaded job would fit on the idle machine.
possible() { ((cpus <= max_cpus && memory <= max_memory && gpus <= ${#all_gpus[@]})); }
too_big() { fail 64 "the host has only $max_cpus CPUs, $max_memory MiB of memory and ${#all_gpus[@]} GPUs"; }

# identify PID: set $identity to the boot id, the pid and the start time of the process. A pid alone is not
# enough, because pids are reused. This fails if the process has exited.
identify() {
    local stat
    { read -r stat <"/proc/$1/stat"; } 2>/dev/null && read -ra stat <<<"${stat##*) }" &&
        [ "${stat[0]}" != Z ] && identity="$boot $1 ${stat[19]}"
}

# Print the pid and the resident pages of each of the task's processes. The supervisor leads a session of its
# own, so they are the other processes of that session.
session() {
    cat /proc/[0-9]*/stat 2>/dev/null | awk -v s=$$ '{ p = $1; sub(/.*\) /, "") } $4 == s && p != s { print p, $22 }'
}

# signal SIGNAL [PID...]: signal these processes, and all that have the task's $HPC_HOST_TASK in their
# environment. That finds the ones that have left the session, such as daemons.
signal() {
    # shellcheck disable=SC2046
    kill -s "$1" $({ printf '%s\n' "${@:2}"; grep -lzxF "HPC_HOST_TASK=$tag.$id.$index" /proc/[0-9]*/environ |
        cut -d/ -f3; } | sort -nu)
} 2>/dev/null

# Take the job $id off the queue if none of its tasks is running or still to start. Its log stays.
retire() {
    local tasks=(running/"$id".*)
    if ((!${#tasks[@]})) && { ((next >= count)) || [ -e "$id/cancel" ]; }; then rm -f "$id"/{env,batch} "$id"; fi
}

# finish HOW PAGES: log how the task $id.$index ended and its peak memory in pages, and release its resources.
# This fails if the spool is full, and can then be called again.
finish() {
    local result=''
    rm -f "$locks/$tag.$id.$index",*
    if load "$id"; then
        [ ! -s "$id/result.$index" ] || result=$(tr '\n' ' ' <"$id/result.$index")
        ((next > index)) || echo $((next = index + 1)) 1<>"$id/next"
        printf '\nend %s %s %s %(%s)T %s %s.\n' "$index" "$1" "$started" -1 $(($2 * $(getconf PAGESIZE))) "$result" \
            >>"$id/log" && sync "$id/log" || return
    elif [ -d "$id" ]; then
        return 1
    fi
    rm -f "running/$id.$index" "$id/result.$index"
    retire
}

# End the tasks whose supervisors are gone, as after a reboot. Such a task is never started again, because it
# may have done part of its work.
reap() {
    for file in running/*; do
        index=${file##*.} id=${file#*/} id=${id%.*} tag=''
        read -r started its_boot pid born <"$file"
        identify "$pid" && [ "$identity" = "$its_boot $pid $born" ] && continue
        load "$id" && signal KILL
        if [ "$its_boot" = "$boot" ]; then finish killed 0; else finish rebooted 0; fi
    done
}

# Set $free_cpus, $free_memory and $free_gpus from the claims, and remove the claims that have lapsed. Any
# login can make a file there, so a name is checked before its numbers are used in arithmetic.
measure() {
    local taken=+ file
    free_cpus=$max_cpus free_memory=$max_memory free_gpus=()
    for file in "$locks"/*; do
        [[ -f $file && ${file##*/} =~ ^[a-z0-9.-]+,([0-9]{1,9}),([0-9]{1,12}),(.*)$ ]] || continue
        if flock -ns 0 <"$file"; then rm -f "$file" 2>/dev/null; continue; fi
        ((free_cpus -= 10#${BASH_REMATCH[1]}, free_memory -= 10#${BASH_REMATCH[2]}))
        taken+=${BASH_REMATCH[3]}+
    done
    for gpu in "${all_gpus[@]}"; do [[ $taken = *+$gpu+* ]] || free_gpus+=("$gpu"); done
}

# Claim resources for the next task of $id, and start its supervisor, which inherits the lock on the claim.
# The supervisor first waits for the queue's lock, so the task cannot run before this has recorded it.
launch() (
    IFS=+ devices="${free_gpus[*]:0:gpus}" IFS=' '
    claim=$locks/$tag.$id.$next,$cpus,$memory,$devices
    set -C
    { exec 6>"$claim"; } && chmod 644 "$claim" && flock 6 || exit
    # A shell starts background commands with INT and QUIT ignored, and the job must not inherit that.
    (trap - INT QUIT; exec setsid /bin/bash -p "$self" supervise "$id" "$next" "${devices//+/,}" 5<&- 7>&- 8>&-) &
    # The start must be on the disk before the task runs, or it could run again after a power cut.
    identify $! && printf '%(%s)T %s\n' -1 "$identity" >"running/$id.$next" &&
        echo $((next + 1)) 1<>"$id/next" && sync "running/$id.$next" running "$id/next" && exit
    kill -s KILL $!
    rm -f "running/$id.$next"
    exit 1
)

# Start the tasks that fit, oldest first, and set $waiting if there were any to start. What a waiting task
# needs is subtracted from the free resources too, so that smaller jobs cannot overtake it for ever.
start_jobs() {
    printf -v now '%(%s)T' -1
    for id in $(printf '%s\n' [0-9]* | sort -n); do
        [ -e "$id/held" ] || [ -e "$id/cancel" ] || ! load "$id" || ! possible && continue
        while ((next < count)); do
            if [ -e "$id/cancel.$next" ]; then echo $((++next)) 1<>"$id/next"; retire; continue; fi
            waiting=1 tasks=(running/"$id".*)
            ((start_at <= now && ${#tasks[@]} < throttle)) || break
            fits=$((cpus <= free_cpus && (!memory || memory <= free_memory) && gpus <= ${#free_gpus[@]}))
            ((!fits)) || launch || return
            ((free_cpus -= cpus, free_memory -= memory, next++))
            free_gpus=("${free_gpus[@]:gpus}")
            ((free_cpus > 0)) || return
            ((fits)) || break
        done
    done
    return 0
}

dispatch() {
    while [ -d "$locks" ] && lock; do
        # If the broker has installed a newer script or other settings, go on with those.
        [ "$self" -ef queue ] || { [ -e queue ] && exec /bin/bash -p "$PWD/queue" dispatch; }
        waiting=''
        reap
        # Locking the directory keeps two logins from claiming the same resources.
        { flock -w 5 5 && measure && start_jobs; } 5<"$locks" || waiting=1
        # The dispatcher's lock is released before the queue's. Otherwise a submit could come in between,
        # find a dispatcher that is about to exit, and start no new one.
        [ -n "$waiting" ] || { exec 7>&-; exit; }
        unlock
        sleep 0.5 7>&-
    done
}

# supervise ID INDEX GPUS: run one task, and check once a second whether it has to be stopped.
supervise() {
    id=$1 index=$2 how='' pages=0 ticks=0
    trap 'how=${how:-stopped}' HUP TERM
    # If the start was not recorded under this pid, the task must not run.
    lock && load "$id" && read -r started _ pid _ <"running/$id.$index" && [ "$pid" = $$ ] || exit
    unlock
    # The time limit is measured in uptime, which setting the clock does not change.
    read -r began _ </proc/uptime
    # This subshell outlives a TERM, so that it can still write the exit status and the CPU times.
    (
        trap : HUP TERM
        trap - INT QUIT
        # shellcheck disable=SC2016
        env -i /bin/bash -O extglob -c '. "$1/env"; builtin export "${@:2}"; builtin exec "$1/batch"' - "$PWD/$id" \
            "HPC_HOST_TASK=$tag.$id.$index" "HPC_HOST_JOB_ID=$id" "HPC_HOST_INDEX=$index" \
            "HPC_HOST_CPUS=$cpus" "CUDA_VISIBLE_DEVICES=$3"
        { echo $?; times; } >"$id/result.$index"
    ) &
    task=$! stopping=''
    while kill -0 "$task"; do
        sleep 1 6>&- &
        wait -n
        kill -0 "$task" || break
        read -r uptime _ </proc/uptime
        elapsed=$(((${uptime/./} - ${began/./}) / 100))
        load "$id"
        if [ -e "$id/cancel" ] || [ -e "$id/cancel.$index" ]; then how=${how:-cancelled}; fi
        ((!walltime || elapsed < walltime)) || how=${how:-timeout}
        # Reading all of /proc is costly, so after the first ten seconds memory is sampled less often.
        if ((++ticks < 10 || ticks % 10 == 0)); then
            pages=$(session | awk -v most="$pages" '{ sum += $2 } END { printf "%.0f", (sum > most ? sum : most) }')
            # A program that cleans /tmp would remove a claim that looks old.
            touch -c "$locks/$tag.$id.$index",*
        fi
        # shellcheck disable=SC2046
        if [ -n "$how" ] && [ -z "$stopping" ]; then
            stopping=$elapsed
            signal TERM $(session | cut -d' ' -f1)
        elif [ -n "$how" ] && ((elapsed >= stopping + 10)); then
            signal KILL $(session | cut -d' ' -f1)
        fi
    done
    # Processes that the script has left behind would use resources that are about to be released.
    # shellcheck disable=SC2046
    signal KILL $(session | cut -d' ' -f1)
    until lock && finish "${how:-exited}" "${pages:-0}" || [ ! -d running ]; do unlock; sleep 5; done
}

# Set $scope to the command through which the dispatcher must be started, if any. With KillUserProcesses=yes,
# systemd-logind kills a login's processes when its connection closes. Those started by `systemd-run --user`
# survive, but only if `loginctl enable-linger` keeps the user's service manager running.
choose_scope() {
    scope=()
    [ -n "${XDG_SESSION_ID-}" ] && ((UID)) || return 0
    local policy user
    policy=$(busctl get-property org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager \
        KillUserProcesses KillExcludeUsers 2>/dev/null) user=$(id -un)
    [[ $policy = 'b true'* && $policy != *\"$user\"* ]] || return 0
    scope=(systemd-run --user --scope --quiet)
    [ "$(loginctl show-user "$user" --property=Linger)" = Linger=yes ] && "${scope[@]}" true ||
        fail 69 "systemd-logind would kill jobs when the connection closes; run \`loginctl enable-linger $user\` there"
}

# Start a dispatcher, unless one is running.
wake() {
    exec 7>>dispatcher
    ! flock -n 7 || setsid -f "${scope[@]}" /bin/bash -p "$self" dispatch </dev/null &>/dev/null 3>&- 8>&-
}

# submit QUEUE HELD TAG COUNT THROTTLE START_AT CPUS MEBIBYTES GPUS WALLTIME BATCH_FILE
# Standard input has the login's environment, and a CPUS of 0 asks for the whole machine. The job exists once
# its link does, so the link is made last, when all its files are on the disk.
submit() {
    cpus=$(($7 ? $7 : max_cpus)) memory=$8 gpus=$9 id=0
    [ "$1" = main ] || fail 64 "there is no queue $1; a host has only the queue main"
    possible || too_big
    [ ! -s last ] || read -r id <last
    while ((++id)); [ -L "$id" ]; do :; done
    folder=${11%/*}/host.$id
    echo "$id" 1<>last && mkdir "$folder" && { umask -p; cat; } >"$folder/env" && install -m 700 "${11}" "$folder/batch" &&
        printf '%s %(%s)T %s\n' "$3" -1 "$4 $5 $6 $cpus $8 $9 ${10}" >"$folder/spec" && echo 0 >"$folder/next" &&
        { [ "$2" = 0 ] || : >"$folder/held"; } && sync last "$folder"/* "${11%/*}"/{script,launch}.* &&
        ln -s "$folder" "$id" || fail 75 "the spool cannot be written"
    echo "submitted $id"
}

# update ID QUEUE CPUS MEBIBYTES GPUS WALLTIME
update() {
    load "$1" 2>/dev/null || fail 64 "the job has ended"
    [ "$2" = main ] || fail 64 "there is no queue $2; a host has only the queue main"
    before="$cpus $memory $gpus" cpus=$(($3 ? $3 : max_cpus)) memory=$4 gpus=$5
    [ "$before" = "$cpus $4 $5" ] || ((!next)) || fail 64 "only the walltime can change once the job has started"
    possible || too_big
    echo "$tag $submitted $count $throttle $start_at $cpus $4 $5 $6" >"$1/new" && sync "$1/new" && mv "$1/new" "$1/spec"
}

# control ACTION ID[.INDEX]...: hold, release or cancel, and print each target that is refused with the reason.
control() {
    for target in "${@:2}"; do
        id=${target%.*}
        load "$id" 2>/dev/null || { echo "$target the job has ended"; continue; }
        case $1 in
        hold) if ((next < count)); then : >"$id/held"; else echo "$target the job has started"; fi ;;
        release) rm -f "$id/held" ;;
        cancel) : >"$id/cancel${target#"$id"}" && retire ;;
        esac || exit
    done
}

# show FOLDER...: print these jobs for listing.py. The line about the host comes last, and shows that the
# listing is complete.
show() {
    for folder; do
        id=${folder##*.}
        [ -d "$folder" ] || continue
        load "$folder" 2>/dev/null || { echo "job $id"; continue; }
        flags=("$folder"/held* "$folder"/cancel*)
        echo "job $id $tag $submitted $count $start_at $cpus $memory $gpus $walltime $next ${flags[*]##*/}"
        for file in running/"$id".*; do read -r started _ <"$file"; echo "running ${file##*.} $started"; done
        [ ! -s "$folder/log" ] || cat "$folder/log" || exit
    done
    printf '\nhost %s\n' "$HOSTNAME $max_cpus $free_cpus $max_memory $free_memory ${#all_gpus[@]} ${#free_gpus[@]}"
}

case $1 in dispatch | supervise) "$@"; exit ;; esac
command -v setsid >/dev/null && lock || fail 69 "the host needs flock and setsid, and a spool that takes locks"
[ -d "$locks" ] || mkdir -m 1777 "$locks"
[ -w "$locks" ] && [ ! -L "$locks" ] || fail 69 "$locks must be a directory that every login can write"
choose_scope
case $1 in
submit | update) "$@" && wake ;;
cancel | hold | release) control "$@" && wake ;;
list) reap; measure; find . -maxdepth 1 -xtype l -delete; show [0-9]* && wake ;;
history) folders=(); for job in "${@:2}"; do folders+=("../$job"/host.*); done; measure; show "${folders[@]}" ;;
*) fail 64 "usage: queue list | cancel ID[.INDEX]... | hold ID... | release ID..." ;;
esac
