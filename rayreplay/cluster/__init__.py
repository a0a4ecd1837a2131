"""Ray: start-up, placement, actors, the barrier, the watchdog and the cpu transport."""
