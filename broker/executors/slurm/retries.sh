# shellcheck shell=sh disable=SC2034
# sbatch and scancel answer some refusals by sleeping and asking again, for up to two minutes. That outlasts
# the broker's time limits and hides the cause, and scancel delivers its signal anew each time.

# without_retries COMMAND...
# Runs the command, but stops it as soon as it announces a retry. The status is then 75 if it ended within
# the first second. It sleeps at least that long, so it has certainly asked only once.
without_retries() {
    read -r hb_began hb_rest </proc/uptime
    {
        {
            read -r hb_parent hb_rest </proc/self/stat
            echo "$hb_parent"
            (exec "$@" 2>&1 >&3 3>&-)
            printf '\n%s\n' "$?"
        } 2>/dev/null | hb_watch >&2
    } 3>&1
}

# Reads the id of the command's parent, the command's standard error, and its status.
hb_watch() {
    read -r hb_parent
    hb_last='' hb_pids=''
    while IFS= read -r hb_line; do
        [ -z "$hb_last" ] || printf '%s\n' "$hb_last"
        hb_last=$hb_line
        case $hb_line in
            *sbatch:*', sleeping and retrying' | *sbatch:*', retrying' | *scancel:*', retrying')
                hb_descendants "$hb_parent" 2>/dev/null
                # shellcheck disable=SC2086 # This is a list of numbers.
                kill $hb_pids 2>/dev/null
                ;;
        esac
    done
    # The pipe has closed, so everything that the command started has ended.
    if [ -n "$hb_pids" ] && [ "$hb_last" = 143 ] && read -r hb_now hb_rest </proc/uptime; then
        [ $((${hb_now%.*}${hb_now#*.} - ${hb_began%.*}${hb_began#*.})) -ge 99 ] || return 75
    fi
    case $hb_last in '' | *[!0-9]*) return 137 ;; esac
    return "$hb_last"
}

# hb_descendants PID: appends them to $hb_pids. A site's wrapper may have the real command as its child.
hb_descendants() {
    hb_children=
    read -r hb_children <"/proc/$1/task/$1/children"
    for hb_child in $hb_children; do
        hb_pids="$hb_pids $hb_child"
        hb_descendants "$hb_child"
    done
}
