# shellcheck shell=sh
# Sourced by the setup scripts that build UCX from Debian's source package.

# The source package comes through lists of our own, so the machine's stay as they are.
private_apt() {
    apt-get -qq -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=- \
        -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" -o APT::Sandbox::User="$(id -un)" "$@"
}

# configure_ucx OPTION...: fetches the source, enters it, and configures it with the FUSE module,
# to be as quick to compile as can be.
configure_ucx() {
    mkdir -p lists/partial
    # shellcheck disable=SC2016 # apt's own variables
    apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) main' 'Label: Debian' 'Component: main' |
        sort -u >sources.list
    private_apt update
    private_apt source ucx
    cd ucx-*/ || return
    ./autogen.sh
    ./configure --with-fuse3 --with-verbs CFLAGS='-g0 -w' CXXFLAGS='-g0 -w -O0' \
        --enable-compiler-opt=0 --disable-static --disable-dependency-tracking \
        --disable-logging --disable-debug --disable-params-check --disable-numa --disable-cma --disable-openmp \
        --without-devx --without-dm --without-ib-hw-tm --without-rdmacm \
        --without-java --without-go --without-cuda --without-rocm --without-knem --without-xpmem --without-bfd "$@"
}

# install_parts DIRECTORY...: builds and installs these directories below src/.
install_parts() {
    for part; do
        make -C "src/$part" -j"$(nproc)"
        make -C "src/$part" install
    done
}
