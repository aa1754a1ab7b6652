"""Pure functions on masked batches: returns, groups, rewards, statistics and losses."""
