"""What each of tpunb's processes needs: a way to be started, a log, and a view of its own stack."""
