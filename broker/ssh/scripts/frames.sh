# shellcheck shell=sh disable=SC2154
# The start of everything that is sent to a login node. The broker has set $hb_key, which is new each time.
# It has also defined `hb_put`, which is explained in shell.py.

# Begin a frame. What is printed next is its body. The key keeps other output from passing for a frame.
say() {
    printf '\n%s %s\n' "$hb_key" "$*"
}

# Run a line of shell, and frame its output, its status and its errors.
run() {
    say out
    { errors=$(eval "$1" 2>&1 >&3); } 3>&1
    say err "$?"
    printf '%s' "$errors"
}
