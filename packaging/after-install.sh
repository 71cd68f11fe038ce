# shellcheck shell=sh
# Both packages run this. A daemon that runs is restarted, and none is started or enabled.
# ucx-vfs@ is left alone, as restarting it would hide running jobs for good.
journalctl --update-catalog >/dev/null 2>&1 || true
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    systemctl try-restart qpwatch.service || true
fi
