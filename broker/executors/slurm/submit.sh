# shellcheck shell=sh disable=SC2034,SC3028,SC2154
# Runs sbatch as `without_retries` in retries.sh does. That function takes four forks, which cost half as much
# as sbatch itself. Here the batch's own shell reads sbatch's errors, so one fork is enough.
hb_through=without_retries

# Sets $hb_errors and $hb_status, in place of `run_submit` in the spool's submit.sh.
hb_run_sbatch() {
    read -r hb_began hb_rest </proc/uptime
    hb_errors='' hb_pids='' hb_break=''
    # Descriptor 5 is the writing end of the pipe on descriptor 4. Only sbatch keeps it open, so reading ends
    # when sbatch does.
    { { exec 2>&5 4<&- 5>&- >>"$hb_claim" && cd "$hb_workdir" && exec "$@"; } & } 5>>/proc/self/fd/4 || {
        run_submit "$@"
        return
    }
    # URG, which `timeout` sends at the batch's soft limit, interrupts `read` and `wait`. It can arrive twice,
    # so both are repeated.
    hb_read_errors <&4
    [ -z "$hb_late" ] || { hb_read_errors; hb_read_errors; } <&4
    wait "$!"
    hb_status=$?
    if [ -n "$hb_late" ] && [ "$hb_status" -gt 128 ]; then
        wait "$!" || wait "$!"
        hb_status=$?
    fi
    if [ -n "$hb_pids" ] && [ "$hb_status" = 143 ] && read -r hb_now hb_rest </proc/uptime; then
        [ $((${hb_now%.*}${hb_now#*.} - ${hb_began%.*}${hb_began#*.})) -ge 99 ] || hb_status=75
    fi
}

# This reads until the pipe closes, and so until everything that sbatch started has ended.
hb_read_errors() {
    while IFS= read -r hb_line || [ -n "$hb_line" ]; do
        [ -n "$hb_line" ] || continue
        hb_errors=$hb_errors$hb_break$hb_line hb_break='
'
        case $hb_line in
            *sbatch:*', sleeping and retrying' | *sbatch:*', retrying')
                hb_pids=$!
                hb_descendants "$!" 2>/dev/null
                # shellcheck disable=SC2086 # This is a list of numbers.
                kill $hb_pids 2>/dev/null
                ;;
        esac
    done
}

# Both branches open a pipe on descriptor 4, which hb_run_sbatch reuses for each sbatch's errors. dash has no
# `<(...)`, but it makes a pipe for a here-document. sbatch is not itself run inside `<(...)`, because `wait`
# now and then loses the status of such a process.
case ${BASH_VERSION:+bash}:${SHELLOPTS-} in
    *posix*) ;;
    bash:*) eval 'exec 4< <(:)' && hb_run_submit=hb_run_sbatch ;;
    *)
        exec 4<<END
END
        [ ! -p /proc/self/fd/4 ] || hb_run_submit=hb_run_sbatch
        ;;
esac
