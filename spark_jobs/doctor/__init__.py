"""`psmesh doctor`: can this cluster run a mesh?"""
