"""The arithmetic of rankings: tests, intervals, and the bound on a lead."""
