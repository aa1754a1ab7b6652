"""The record of what a policy wrote, every way into it, and what it earned."""
