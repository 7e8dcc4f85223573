"""Planning a campaign, and running it on one machine or several."""
