"""The report: a sweep as one self-contained web page."""
