# shellcheck shell=sh disable=SC2154
# Submits a batch, with one process per job. The broker has set $expiry, $wrapper and $wrapper_text.

# Finish and leave receipts, even if the link is cut.
trap '' HUP PIPE
# `timeout` sends this when the batch has had its time. The job in hand is finished and the rest are left.
late=
trap 'late=1' URG

# begin DIRECTORY...
begin() {
    fence
    # A script that was held up on its way must not outlive the claims that would stop it.
    [ "$(date +%s)" -le "$expiry" ] || exit
    if [ ! -s "$wrapper" ]; then
        if ! errors=$({ printf '%s' "$wrapper_text" | cat >|"$wrapper.$$" && mv -f "$wrapper.$$" "$wrapper"; } 2>&1); then
            rm -f "$wrapper.$$"
            say unwritable
            exit
        fi
    fi
    mkdir -p -- "$@" 2>/dev/null
}

# submit UID TRY WORKDIR SCRIPT LAUNCH BATCH COMMAND...
submit() {
    [ -z "$late" ] || return
    uid=$1 try=$2 workdir=$3 script=$4 launch=$5 batch=$6
    shift 6
    dir=$spool/jobs/$uid
    claim=$dir/try.$try
    if true 2>/dev/null >"$claim"; then
        attempt "$@"
    elif [ -e "$claim" ]; then
        receipt
    else
        late=1
        say unwritable
    fi
}

# Only the creator of the claim gets here.
attempt() {
    if ! { cd "$dir" && printf '%s' "$script" >"script.$try" && printf '%s' "$launch" >"launch.$try"; } 2>/dev/null; then
        rm -f "$dir/script.$try" "$dir/launch.$try"
        late=1
        say unwritten "$uid"
        say unwritable
        return
    fi
    if [ -d "$workdir" ] && [ -x "$workdir" ]; then
        errors=$(
            exec "$@" 2>&1 >>"$claim" <<BATCH
$batch
BATCH
        )
        status=$?
    else
        errors=$(mkdir -p -- "$workdir" 2>&1 && echo 'Permission denied')
        status=workdir
    fi
    printf '\n%s status %s\n%s\n%s end\n' "$uid" "$status" "$errors" "$uid" >>"$claim"
    receipt
}

receipt() {
    say receipt "$uid"
    while IFS= read -r line; do
        printf '%s\n' "$line"
    done <"$claim"
}
