"""Figures, methods text and pages, drawn from the written outputs."""
