#!/bin/bash
# On a bare Debian 12, a new user with sudo needs the README's two commands and nothing else.
# shellcheck disable=SC2016 # Inner shells expand the quoted text.
# shellcheck source=test/packaging/common.sh
source "$WEFT_SOURCE/test/packaging/common.sh"

root=$scratch/root
if ((EUID != 0)) || ! command -v debootstrap >/dev/null || [[ ! -e $WEFT_SOURCE/.git ]]; then
  skip "./run works on a bare Debian 12" "it needs root, debootstrap and a git checkout"
  finish
fi

# The root's mounts live in a namespace of their own, and so end with the command.
inside() {
  unshare --mount sh -ec 'mount --bind "$0" "$0"; cd "$0"
    for folder in dev proc sys; do mount --rbind "/$folder" "$folder"; done
    mkdir -p old; pivot_root . old; umount -l old; exec "$@"' "$root" "$@"
}

# The new system installs from wherever this one does.
make_root() {
  local mirror
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Codename: bookworm' | head -n 1)
  quietly debootstrap --variant=minbase --include=sudo bookworm "$root" ${mirror:+"$mirror"} &&
    cp /etc/hosts "$root/etc" && inside useradd -m newcomer &&
    echo 'newcomer ALL=(ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/newcomer" &&
    git clone -q "$WEFT_SOURCE" "$root/home/newcomer/weft" && inside chown -R newcomer: /home/newcomer
}

as_newcomer() { quietly inside su - newcomer -c "cd weft && $1" && tail -n 3 "$scratch/quiet.log"; }

prepare "a bare Debian 12" make_root
check "./run demo works on a bare Debian 12" as_newcomer './run demo'
if [[ ${WEFT_TEST_FULL-} == 1 ]]; then
  check "./run test passes on a bare Debian 12" as_newcomer './run test'
else
  skip "./run test passes on a bare Debian 12" "it repeats the whole suite; set WEFT_TEST_FULL=1"
fi
finish
