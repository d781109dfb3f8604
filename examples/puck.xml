<mujoco model="puck">
  <option timestep="0.005"/>
  <worldbody>
    <light pos="0 0 1"/>
    <camera name="top" pos="0 0 1" fovy="60"/>
    <geom type="plane" size="1 1 0.1" rgba="0.9 0.9 0.9 1"/>
    <body name="target" mocap="true">
      <geom type="cylinder" size="0.06 0.001" rgba="0.1 0.8 0.2 1" contype="0" conaffinity="0"/>
    </body>
    <body name="puck" pos="0 0 0.02">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="y" type="slide" axis="0 1 0"/>
      <geom type="cylinder" size="0.03 0.01" mass="0.1" rgba="0.2 0.3 0.9 1"/>
    </body>
  </worldbody>
  <actuator>
    <position joint="x" kp="40" kv="4" ctrlrange="-0.5 0.5"/>
    <position joint="y" kp="40" kv="4" ctrlrange="-0.5 0.5"/>
  </actuator>
</mujoco>
