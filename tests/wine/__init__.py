"""mutex on Windows' own Python, under Wine. tests/windows runs these."""
