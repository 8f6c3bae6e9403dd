# shellcheck shell=bash disable=SC2154,SC2015
# A batch queue for one machine. Usage: queue list | cancel ID[.INDEX]... | hold ID... | release ID...
#
# The broker installs this in the site's spool, below a line that sets $max_cpus, $all_gpus and $locks. A
# dispatcher runs while jobs wait, and each running task has a supervisor. A plain job is one task, number 0.
#
#   ID                 a link to the job's folder, until its last task has ended
#   ID/spec            what the job asks for; see `load`
#   ID/next            the first task that has not been started
#   ID/log             a line for each task that has ended
#   ID/held, ID/cancel[.INDEX]
#   running/ID.INDEX   when the task started, and the boot and process of its supervisor
#   $locks/TASK,CPUS,MEGABYTES,GPUS
#                      what a task of any login has taken; it counts for as long as the file is locked
shopt -s nullglob
export LC_ALL=C
self=$(readlink -f "$0") && cd "${self%/*}" || exit
boot=$(cat /proc/sys/kernel/random/boot_id) && read -r _ max_memory _ </proc/meminfo || exit
max_memory=$((max_memory / 1024)) max_cpus=${max_cpus:-$(OMP_NUM_THREADS='' OMP_THREAD_LIMIT='' nproc)}

fail() { echo "$2" >&2; exit "$1"; }
lock() { exec 8>>lock && flock 8; }
unlock() { exec 8>&-; }
load() { read -r tag submitted count throttle start_at cpus memory gpus walltime <"$1/spec" && read -r next <"$1/next"; }
possible() { ((cpus <= max_cpus && memory <= max_memory && gpus <= ${#all_gpus[@]})); }
too_big() { fail 64 "the host has only $max_cpus CPUs, $max_memory MiB of memory and ${#all_gpus[@]} GPUs"; }

# identify PID: process ids are used again, but not with the same start time in one boot. A zombie has none.
identify() {
    local stat
    { read -r stat <"/proc/$1/stat"; } 2>/dev/null && read -ra stat <<<"${stat##*) }" &&
        [ "${stat[0]}" != Z ] && identity="$boot $1 ${stat[19]}"
}

# Print the id and resident pages of each process in this session, which a supervisor shares with its task.
session() {
    cat /proc/[0-9]*/stat 2>/dev/null | awk -v s=$$ '{ p = $1; sub(/.*\) /, "") } $4 == s && p != s { print p, $22 }'
}

# signal SIGNAL [PID...]: the variable also finds those of the task's processes that have left the session.
signal() {
    # shellcheck disable=SC2046
    kill -s "$1" $({ printf '%s\n' "${@:2}"; grep -lzxF "HPC_HOST_TASK=$tag.$id.$index" /proc/[0-9]*/environ |
        cut -d/ -f3; } | sort -nu)
} 2>/dev/null

retire() {
    local tasks=(running/"$id".*)
    if ((!${#tasks[@]})) && { ((next >= count)) || [ -e "$id/cancel" ]; }; then rm -f "$id"/{env,batch} "$id"; fi
}

# finish HOW PAGES: record the end of the task $id.$index. It fails if the spool is full.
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

# End the tasks whose supervisors are gone. None is started again, since it may have done part of its work.
reap() {
    for file in running/*; do
        index=${file##*.} id=${file#*/} id=${id%.*} tag=''
        read -r started its_boot pid born <"$file"
        identify "$pid" && [ "$identity" = "$its_boot $pid $born" ] && continue
        load "$id" && signal KILL
        if [ "$its_boot" = "$boot" ]; then finish killed 0; else finish rebooted 0; fi
    done
}

# Set $free_cpus, $free_memory and $free_gpus. Other logins write these names, so each is checked.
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

# Start the next task of $id. The supervisor inherits the claim's lock, and waits until this pass is over.
launch() (
    IFS=+ devices="${free_gpus[*]:0:gpus}" IFS=' '
    claim=$locks/$tag.$id.$next,$cpus,$memory,$devices
    set -C
    { exec 6>"$claim"; } && chmod 644 "$claim" && flock 6 || exit
    # A shell starts background commands with INT and QUIT ignored, and the job must not inherit that.
    (trap - INT QUIT; exec setsid /bin/bash -p "$self" supervise "$id" "$next" "${devices//+/,}" 5<&- 7>&- 8>&-) &
    # A task must be on record before it can run, or a power cut could lead to a second run.
    identify $! && printf '%(%s)T %s\n' -1 "$identity" >"running/$id.$next" &&
        echo $((next + 1)) 1<>"$id/next" && sync "running/$id.$next" running "$id/next" && exit
    kill -s KILL $!
    rm -f "running/$id.$next"
    exit 1
)

# Start what fits, oldest first. A job that must wait keeps its share from later ones, so it cannot starve.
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
        [ "$self" -ef queue ] || { [ -e queue ] && exec /bin/bash -p "$PWD/queue" dispatch; }
        waiting=''
        reap
        # The directory's lock keeps two logins from taking the same room.
        { flock -w 5 5 && measure && start_jobs; } 5<"$locks" || waiting=1
        # The dispatcher's lock goes first, so that whoever submits next starts another.
        [ -n "$waiting" ] || { exec 7>&-; exit; }
        unlock
        sleep 0.5 7>&-
    done
}

supervise() {
    id=$1 index=$2 how='' pages=0 ticks=0
    trap 'how=${how:-stopped}' HUP TERM
    lock && load "$id" && read -r started _ pid _ <"running/$id.$index" && [ "$pid" = $$ ] || exit
    unlock
    read -r began _ </proc/uptime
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
        if ((++ticks < 10 || ticks % 10 == 0)); then
            pages=$(session | awk -v most="$pages" '{ sum += $2 } END { printf "%.0f", (sum > most ? sum : most) }')
            touch -c "$locks/$tag.$id.$index",* # or a cleaner of /tmp would remove it
        fi
        # shellcheck disable=SC2046
        if [ -n "$how" ] && [ -z "$stopping" ]; then
            stopping=$elapsed
            signal TERM $(session | cut -d' ' -f1)
        elif [ -n "$how" ] && ((elapsed >= stopping + 10)); then
            signal KILL $(session | cut -d' ' -f1)
        fi
    done
    # shellcheck disable=SC2046
    signal KILL $(session | cut -d' ' -f1)
    until lock && finish "${how:-exited}" "${pages:-0}" || [ ! -d running ]; do unlock; sleep 5; done
}

# With KillUserProcesses, systemd-logind ends all that a login has started when its connection closes. Only a
# scope of the user's own service manager escapes that, and that manager stays only if the user lingers.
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

wake() {
    exec 7>>dispatcher
    ! flock -n 7 || setsid -f "${scope[@]}" /bin/bash -p "$self" dispatch </dev/null &>/dev/null 3>&- 8>&-
}

# submit QUEUE HELD TAG COUNT THROTTLE START_AT CPUS MEGABYTES GPUS WALLTIME BATCH_FILE, with the login's
# environment as standard input. With 0 CPUs the job takes all. The link makes it a job, so that comes last.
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

# update ID QUEUE CPUS MEGABYTES GPUS WALLTIME
update() {
    load "$1" 2>/dev/null || fail 64 "the job has ended"
    [ "$2" = main ] || fail 64 "there is no queue $2; a host has only the queue main"
    before="$cpus $memory $gpus" cpus=$(($3 ? $3 : max_cpus)) memory=$4 gpus=$5
    [ "$before" = "$cpus $4 $5" ] || ((!next)) || fail 64 "only the walltime can change once the job has started"
    possible || too_big
    echo "$tag $submitted $count $throttle $start_at $cpus $4 $5 $6" >"$1/new" && sync "$1/new" && mv "$1/new" "$1/spec"
}

# control ACTION ID[.INDEX]...: print each target that is refused, with the reason.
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

# show FOLDER...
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
