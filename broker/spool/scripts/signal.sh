# shellcheck shell=sh disable=SC2154
# Sends a signal at most once. It follows spool.sh, so `>` creates a file only if it is not there.
#
#   jobs/UID/once.REQUEST   the claim on sending one request's signal, and then how that went

# signal_once UID REQUEST LINE: print the status of LINE and its words, whether it runs now or ran before.
# An earlier run that left no status prints `unknown`, since its signal may or may not have gone.
signal_once() {
    claim=$spool/jobs/$1/once.$2
    if true 2>/dev/null >"$claim"; then
        words=$(eval "$3" 2>&1)
        outcome="$? $words"
        printf '%s\n' "$outcome" 2>/dev/null >>"$claim"
        printf '%s\n' "$outcome"
    elif [ -e "$claim" ]; then
        { [ -s "$claim" ] && cat "$claim"; } || echo unknown
    else
        echo '1 the spool cannot be written'
    fi
}

# each_of LINE...: succeed if any does, since a task may have ended since it was listed. A line that was
# killed may have sent its signal, so its status is passed on at once.
each_of() {
    best=1
    for line; do
        eval "$line"
        status=$?
        [ "$status" -lt 124 ] || return "$status"
        [ "$status" != 0 ] || best=0
    done
    return "$best"
}
