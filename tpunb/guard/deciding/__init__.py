"""The controller's side of the guard: it collects the ranks' votes, and decides them."""
