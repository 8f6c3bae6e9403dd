# shellcheck shell=sh disable=SC2154
# Runs once in each new shell, after the login's profile. The broker has set $hb_setup and $hb_prelude.

say home
printf %s "$HOME"

say setup
# tcsh and zsh cannot export their `module` command to this shell. Lmod and Environment Modules both set
# MODULESHOME, where init/sh defines the command for sh.
if [ -n "$hb_setup" ] && ! command -v module >/dev/null && [ -r "${MODULESHOME-}/init/sh" ]; then
    # shellcheck source=/dev/null
    . "$MODULESHOME/init/sh" 2>&1
fi
command eval "$hb_setup" 2>&1
hb_status=$?

# Shell options that the profile or `setup` set must not apply to our scripts, and ours must not reach a job.
set +aeu
# shellcheck disable=SC3045
[ -z "${BASH-}" ] || export -n SHELLOPTS BASHOPTS
hb_submit_command=
eval "$hb_prelude"

say login "$hb_status" "$(date +%s)" "${BASH:+ba}sh" "$(id -un)"
printf %s "$HOME"
say variables
env -0
# shellcheck disable=SC3013 # Every shell has -ef.
[ ! /bin/sh -ef /bin/bash ] || say sh-is-bash
# bash looks through a PATH with `~` in it, and runs a wrapper that has no `#!` line as a bash script. Otherwise
# any shell starts the same submit command in the same way.
case :$PATH in
    *':~'*) ;;
    *) case $(command head -c 4 <"$(command -v "$hb_submit_command")") in '#!'* | ?ELF) say any-shell ;; esac ;;
esac 2>/dev/null
command -v timeout >/dev/null || say lacking
