"""The HTML report and the local web page."""
