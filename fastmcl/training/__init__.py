"""A recipe says what one step computes, one engine runs any recipe, and the loop keeps the run folder."""
