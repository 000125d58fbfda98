"""The types that sources, the planner, the renderers and formats share."""
