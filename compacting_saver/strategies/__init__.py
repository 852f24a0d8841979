"""What takes the place of the older messages, and the planner that runs the strategies in turn."""
