"""The MuJoCo conveyor scene, its cameras and its scripted expert."""
