#!/bin/bash
# weft installs from its tarball, from a clone and from its Debian package, and then needs no source.
# shellcheck disable=SC2016 # Inner shells expand the quoted text.
# shellcheck source=test/packaging/common.sh
source "$WEFT_SOURCE/test/packaging/common.sh"

prepare "the MPI example" "$WEFT_SOURCE/test/mpi/build" system
cp test/mpi/system/mpi_ring "$scratch"
cd "$scratch" || exit

# It builds every test but runs few, as the other suites have run them all.
distcheck() {
  mkdir dist && cd dist && quietly "$WEFT_SOURCE/configure" &&
    quietly make distcheck TESTS='test/unit/wire test/clients/pingpong.sh test/mpi/system.sh' &&
    mv weft-*.tar.gz "$scratch/weft.tar.gz"
}

unpack() { mkdir "$1" && tar -xf weft.tar.gz -C "$1" --strip-components=1; }

tarball_is_whole() {
  equal .gitignore "$(comm -23 <(git -C "$WEFT_SOURCE" ls-files | sort) \
    <(tar -tf weft.tar.gz | cut -d / -f 2- | sort))"
}

# installs_from FOLDER
installs_from() {
  local prefix=$scratch/$1-prefix
  (cd "$1" && quietly ./configure --prefix="$prefix" && quietly make install) && rm -rf "$1" &&
    equal fi_prov_ini "$(nm -D --defined-only -j "$prefix/lib/libfabric/libweft-fi.so")" &&
    "$prefix/bin/weft-run" --soft mpirun -n 4 ./mpi_ring
}

installs_from_tarball() { unpack tarball && installs_from tarball; }

installs_from_clone() {
  git clone -q "file://$WEFT_SOURCE" clone && quietly clone/autogen.sh && installs_from clone
}

# The shm provider's addresses hold the process id.
offers() { fi_info -v 2>&1 | sed 's|fi_shm://[0-9]*||'; }

changes_nothing_without_a_device() {
  local plugins=$scratch/tarball-prefix/lib/libfabric
  FI_PROVIDER_PATH=$plugins fi_info -l | grep '^weft:' &&
    diff <(offers) <(FI_PROVIDER_PATH=$plugins offers)
}

builds_package() {
  local options='nocheck noopt'
  [[ ${WEFT_TEST_FULL-} != 1 ]] || options=nocheck # Optimised, as users get it.
  unset CFLAGS CXXFLAGS
  unpack package && DEB_BUILD_OPTIONS=$options quietly env -C package dpkg-buildpackage -b -uc &&
    rm -rf package
}

# The guest is root on a copy of this machine, so a package can be installed there and be forgotten.
package_works() {
  "$WEFT_SOURCE/test/vm/run" sh -ec 'dpkg -i weft_*.deb; fi_info -p weft | grep -m 1 "provider: weft"
    weft-run mpirun -n 2 ./mpi_ring; weft-run --soft mpirun -n 2 ./mpi_ring'
}

check "make distcheck passes" distcheck
check "installed from the tarball, weft runs the MPI example" installs_from_tarball
if [[ -e $WEFT_SOURCE/.git ]]; then
  check "the tarball holds every file of the repository" tarball_is_whole
  check "installed from a clone, weft runs the MPI example" installs_from_clone
else
  skip "installed from a clone, weft runs the MPI example" "the source is no git checkout"
fi
behaviour="with no RDMA device, an installed weft changes nothing for other providers"
if compgen -G '/dev/infiniband/uverbs*' >/dev/null; then
  skip "$behaviour" "this machine has one"
else
  check "$behaviour" changes_nothing_without_a_device
fi
check_with dh "the Debian package builds" builds_package
check_with lintian "lintian finds no error in the package" lintian --fail-on error weft_*.deb
check_with dh "libfabric finds the package's plug-in by itself, and the MPI example runs" package_works
finish
