"""Distilling and calibrating a draft for a flow policy."""
