"""Ray: the connection, reserved nodes, the ranks' actors, the barrier, the watchdog and the cpu transport."""
