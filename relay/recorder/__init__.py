"""The one way into the store: it masks, attributes, appends, exports and recovers."""
