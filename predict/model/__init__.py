"""The physics: the time of one step, and what users see of many."""
