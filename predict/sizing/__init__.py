"""From a demand to the cheapest fleet that meets it."""
