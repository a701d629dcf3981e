"""The scorers of the strategies other than `next` and `for_you`, shared by every algorithm."""
