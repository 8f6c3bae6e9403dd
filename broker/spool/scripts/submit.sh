# shellcheck shell=sh disable=SC2154
# Submits a batch. The broker has set $hb_expiry, $hb_wrapper, $hb_wrapper_text, $hb_cap_refusal, and
# $hb_through, which is `exec` or a function that runs the submit command. It may also have set
# $hb_run_submit to a function that takes the place of `run_submit`.
#
# A job inherits this shell's environment. Every variable here starts with hb_, so that none overwrites one
# that the login's profile has exported.

# Finish and record each result, even if the connection is lost.
trap '' HUP PIPE
# `timeout` sends URG at `SOFT_LIMIT` in ssh/shell.py, well before the batch would be killed. Once $hb_late is
# set, for that or another reason, the current submission is finished and the rest are skipped.
hb_late=
trap 'hb_late=1' URG
# The uids of the jobs whose working directories hang, each between spaces.
hb_hung=
hb_scripts=

# begin DIRECTORY...: stop if the lease has moved on or the batch has expired. Then install the wrapper, and
# make these directories, which are the broker's own and so private.
begin() {
    fence
    # A script that was delayed on its way must not run after the claims that would stop it have been swept
    # away.
    # shellcheck disable=SC3028 # bash has the time in a variable, which saves a process.
    [ "${EPOCHSECONDS:-$(date +%s)}" -le "$hb_expiry" ] || exit
    if [ ! -s "$hb_wrapper" ] &&
        ! { printf '%s' "$hb_wrapper_text" | cat >|"$hb_wrapper.$$" && mv -f "$hb_wrapper.$$" "$hb_wrapper"; }; then
        rm -f "$hb_wrapper.$$"
        say unwritable
        exit
    fi
    # shellcheck disable=SC2174 # the directories above are not ours, and keep the login's umask
    mkdir -p -m 700 -- "$@"
}

# submit UID SUBMISSION WORKDIR SCRIPT LAUNCH BATCH BATCH_FILE LOG COMMAND...
submit() {
    [ -z "$hb_late" ] || return
    hb_uid=$1 hb_try=$2 hb_workdir=$3 hb_script=$4 hb_launch=$5 hb_batch=$6
    hb_dir=$hb_spool/jobs/$hb_uid
    hb_batch_file=$hb_dir/$7 hb_log=$8 hb_claim=$hb_dir/try.$hb_try
    shift 8
    if true 2>/dev/null >"$hb_claim"; then
        # Packing a finished job's folder removes its claims, so winning the claim does not prove that the job
        # is new. `closed` is checked after the claim, so that packing cannot come between the two.
        if [ -s "$hb_dir/closed" ]; then
            rm -f "$hb_claim"
            say packed "$hb_uid"
            return
        fi
        attempt "$@"
    elif [ -e "$hb_claim" ]; then
        receipt
    else
        hb_late=1
        say unwritable
    fi
}

# The scheduler's log is made now, so that a spool that fills up later cannot fail the job.
write_files() {
    printf '%s' "$hb_script" >"$hb_dir/script.$hb_try" &&
        hb_put "$hb_launch" >"$hb_dir/launch.$hb_try" &&
        printf '%s\n' "$hb_batch" >"$hb_batch_file" &&
        { [ -z "$hb_log" ] || true >>"$hb_dir/$hb_log"; }
}

# A site's wrapper around the command may look at the file, and at the directory that it runs in.
run_submit() {
    hb_errors=$(exec 2>&1 >>"$hb_claim" && cd "$hb_workdir" && "$hb_through" "$@")
    hb_status=$?
}

# Only the creator of the claim gets here.
attempt() {
    if ! write_files 2>/dev/null; then
        rm -f "$hb_dir/script.$hb_try" "$hb_dir/launch.$hb_try" "$hb_batch_file"
        hb_late=1
        say unwritten "$hb_uid"
        say unwritable
        return
    fi
    if [ "${hb_hung#*" $hb_uid "}" != "$hb_hung" ]; then
        hb_errors='' hb_status=hung
    elif [ -d "$hb_workdir" ] && [ -x "$hb_workdir" ]; then
        "${hb_run_submit:-run_submit}" "$@" "$hb_batch_file"
        hb_scripts="$hb_scripts $hb_uid/script.$hb_try"
        # At the site's cap on queued jobs, the rest of the batch would only be refused too.
        if [ "$hb_status" != 0 ] && [ -n "$hb_cap_refusal" ]; then
            printf '%s\n' "$hb_errors" | grep -Eq -- "$hb_cap_refusal" && hb_late=1
        fi
    else
        hb_errors=$(mkdir -p -- "$hb_workdir" 2>&1 && echo 'Permission denied')
        hb_status=workdir
    fi
    printf '\n%s status %s\n%s\n%s end\n' "$hb_uid" "$hb_status" "$hb_errors" "$hb_uid" >>"$hb_claim"
    receipt
}

# One chmod for the whole batch spares each wrapper from running its own. A batch of one job skips it, because
# it would save nothing and would delay the answer.
# shellcheck disable=SC2086 # The names have no spaces.
end_batch() {
    case $hb_scripts in ' '*' '*) cd "$hb_spool/jobs" && chmod u+x $hb_scripts ;; esac
}

receipt() {
    hb_receipt=
    while IFS= read -r hb_line; do
        hb_receipt="$hb_receipt$hb_line
"
    done <"$hb_claim"
    printf '\n%s receipt %s\n%s' "$hb_key" "$hb_uid" "$hb_receipt$hb_line"
}

# keep_manifest UID JSON: a restore could not find an allocation without its manifest, so the rest of the batch
# is left if this cannot be written.
keep_manifest() {
    [ -z "$hb_late" ] || return
    { [ -d "$hb_spool/jobs/$1" ] || mkdir -m 700 "$hb_spool/jobs/$1"; } &&
        printf '\nsent %s\n' "$2" >>"$hb_spool/jobs/$1/result" && return
    hb_late=1
    say unwritable
}
