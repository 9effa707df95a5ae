"""Particle swarms, the water cycle, and their hybrids."""
