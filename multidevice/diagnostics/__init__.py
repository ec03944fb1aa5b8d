"""Shows what a plan will do, and what a call did."""
