# shellcheck shell=bash
# Where downloads are kept between runs: outside the source tree, so that every clone shares them.
# shellcheck disable=SC2034 # For the scripts that source this one.
cache=${WEFT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/weft}

# cached DIRECTORY COMMAND...
# Runs COMMAND to fill DIRECTORY, unless an earlier or a concurrent call has done so.
cached() {
  local directory=$1
  shift
  [[ -e $directory/.complete ]] && return
  mkdir -p "${directory%/*}" || return
  {
    flock 9
    [[ -e $directory/.complete ]] && return
    rm -rf "$directory"
    "$@" 9>&- && touch "$directory/.complete"
  } 9>"$directory.lock"
}
