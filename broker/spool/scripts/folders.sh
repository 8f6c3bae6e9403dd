# shellcheck shell=sh disable=SC2154
# Reads back what results.sh and submit.sh have left. It follows spool.sh.
# A file that is there but cannot be read ends the script, so that it is never taken for one that is missing.

# show_spool: the serial, whether it changed in the last minute, and the epochs of those who have acted here.
show_spool() {
    require_spool
    cd "$spool" || exit
    noted=0 fresh=0
    [ ! -s serial ] || read -r noted <serial || exit
    [ -z "$(find serial -mmin -1 2>/dev/null)" ] || fresh=1
    say spool "$noted" "$fresh"
    QUOTING_STYLE=literal ls epochs || exit
}

# any_folder UID...
any_folder() {
    for uid; do
        [ ! -d "$spool/jobs/$uid" ] || { say found; return; }
    done
}

# changed_folders [MINUTES]
changed_folders() {
    say changed
    cd "$spool/jobs" && find . ! -name . -prune ${1:+-mmin "-$1"} || exit
}

show_lines() {
    while IFS= read -r line; do
        printf '%s\n' "$line"
    done <"$1" || exit
}

# show_packs UID...: a restore reads every recent folder, so one process does what `packed` does for each.
show_packs() {
    LC_ALL=C KEY=$hb_key awk 'BEGIN {
        for (at = 1; at < ARGC; at++) {
            printf "\n%s packed %s\n", ENVIRON["KEY"], ARGV[at]
            file = ARGV[at] "/closed"
            while ((got = (getline line <file)) > 0 && line != "end") print line
            if (got < 0) exit 1
            close(file)
        }
    }' "$@"
}

# show_folders UID...
show_folders() {
    require_spool
    cd "$spool/jobs" || exit
    packs=
    for uid; do
        [ -d "$uid" ] || continue
        [ -r "$uid" ] && [ -x "$uid" ] || exit
        [ ! -s "$uid/closed" ] || packs="$packs $uid"
        for claim in "$uid"/try.*; do
            [ -e "$claim" ] || continue
            say claim "$uid" "${claim##*.}"
            show_lines "$claim"
        done
        if [ -L "$uid/mark" ]; then
            say holder "$uid"
            readlink "$uid/mark" || exit
        elif [ -e "$uid/mark" ]; then
            say holder "$uid"
            echo broker
            show_lines "$uid/mark"
        fi
        if [ -e "$uid/result" ]; then
            say result "$uid"
            show_lines "$uid/result"
        fi
        [ ! -e "$uid/closed" ] || say closed "$uid"
    done
    # shellcheck disable=SC2086 # The uids are hexadecimal.
    [ -z "$packs" ] || show_packs $packs || exit
}

# show_runs UID...: each job's or task's latest start and, if it has been closed, the wrapper's report on it.
show_runs() {
    require_spool
    cd "$spool/jobs" || exit
    for uid; do
        for file in "$uid"/run "$uid"/run.[0-9]*; do
            [ -s "$file" ] || continue
            read -r start <"$file" || exit
            task=${file#"$uid"/run}
            say run "$uid" "$start" "index$task"
            if [ -e "$uid/closed" ] || [ -e "$uid/closed$task" ]; then
                [ ! -e "$uid/report$task.$start" ] || show_lines "$uid/report$task.$start"
            fi
        done
    done
}
