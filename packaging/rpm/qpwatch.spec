# A template: packaging/build fills it in and appends the list of files.

# The files are packed as they were staged, in a form that RHEL 8 reads.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
%global _binary_filedigest_algorithm 8

Name: qpwatch
Version: @VERSION@
Release: @REVISION@
Summary: Watchdog for stuck RDMA queue pairs
License: BSD-3-Clause
AutoReqProv: no
Requires: glibc >= @GLIBC@

%description
Says which queue pair on an InfiniBand or RoCE compute node is stuck,
whose it is and why.

%install
cp -a "%{tree}/." "%{buildroot}"

%post
@AFTER_INSTALL@

%preun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl disable --now qpwatch.service || true
fi

%postun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi

%files
