"""Views of compiled programs: their collectives, their timings and their plans."""
