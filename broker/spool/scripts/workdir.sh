# shellcheck shell=sh disable=SC2154
# Removes a job's working directory. It follows spool.sh. Cut short, either step can be run again.

# unsaved WHY: report the current log, by its path in the working directory.
unsaved() {
    say unsaved "$1"
    printf '%s' "$inside"
}

# save_log FILE COPY
save_log() {
    [ ! -e "$2" ] || return
    case $1 in
    "$workdir"/*) inside=${1#"$workdir"/} ;;
    *)
        # The path may reach the working directory under another name.
        inside=$(cd "${1%/*}/" 2>/dev/null && pwd -P)/${1##*/}
        case $inside in "$real"/*) inside=${inside#"$real"/} ;; *) return ;; esac
        ;;
    esac
    [ -f "$1" ] || return
    if [ ! -s "$1" ]; then
        true 2>/dev/null >"$2"
    elif ! size=$(wc -c <"$1"); then
        unsaved uncopied
    elif [ "$((size))" -gt "$most" ]; then
        unsaved large
    elif [ -L "$1" ] || ! ln "$1" "$2"; then
        cp "$1" "$2.part" && mv "$2.part" "$2" && return
        rm -f "$2.part"
        unsaved uncopied
    fi
}

# save_logs UID WORKDIR BYTES ENDING: logs of up to BYTES go to the spool, where `logs` still finds them. The
# logs of an attempt that was retried have ENDING after their names.
save_logs() {
    dir=$spool/jobs/$1 workdir=$2 most=$3 runs=0
    real=$(cd "$workdir" 2>/dev/null && pwd -P) || real=$workdir
    true 2>/dev/null >>"$spool/jobs/$1/closed"
    # The earlier pieces of an array have been packed, so their `run` files are taken out again.
    packed "$1" | (cd "$dir" && LC_ALL=C awk -F: '/^\.\/run[.0-9]*:/ {
        if ($1 != name) close(name)
        name = $1; print substr($0, length(name) + 2) >name }')
    for record in "$dir"/run*; do
        task=${record#"$dir/run"}
        output_paths "$1" "$task" || continue
        runs=$((runs + 1))
        [ ! -f "$stdout$4" ] || stdout=$stdout$4
        [ ! -f "$stderr$4" ] || stderr=$stderr$4
        save_log "$stdout" "$dir/stdout$task"
        [ "$stdout" = "$stderr" ] || save_log "$stderr" "$dir/stderr$task"
    done
    say runs "$runs"
}

# remove_workdir WORKDIR
remove_workdir() {
    say errors
    rm -rf -- "$1" 2>&1 | head -n 1
    [ -e "$1" ] || say removed
}
