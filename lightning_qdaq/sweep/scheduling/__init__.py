"""The loop that runs a sweep, and the rules by which it places, retries and stops trials."""
