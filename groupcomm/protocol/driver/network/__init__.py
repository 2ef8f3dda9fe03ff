"""The driver's measurements of a group's links, and the regions that follow from them."""
