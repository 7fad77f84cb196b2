"""The steps that the one loop can call. All give the plain step's result, up to rounding and random draws."""
