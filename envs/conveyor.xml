<!-- An arm with the SO-101's joints and rough proportions, a belt and two bins. Metres and degrees.
     The arm faces +x, so its left is +y. The belt runs from its left to its right. -->
<mujoco model="conveyor_sort">
  <option timestep="0.00333333333333333333" integrator="implicitfast" cone="elliptic" impratio="5"/>
  <visual><global azimuth="160" elevation="-35"/></visual>
  <statistic center="0.12 0 0.05" extent="0.5"/>

  <default>
    <geom type="box" friction="0.5" solref="0.008 1"/>
    <default class="arm">
      <!-- Arm parts collide with the scene, and not with each other. -->
      <geom contype="0" conaffinity="1" density="500" rgba="0.93 0.93 0.95 1"/>
      <joint axis="0 1 0" armature="0.005"/>
      <position kp="25" kv="1" forcerange="-3 3" inheritrange="1"/>
      <default class="servo"><geom rgba="0.13 0.13 0.15 1"/></default>
      <default class="jaw">
        <geom size="0.003 0.011 0.024" friction="1.2" condim="4" rgba="0.62 0.45 0.85 1"/>
        <joint type="slide" range="0 0.03" armature="0.05"/>
        <position kp="250" kv="10" forcerange="-10 10"/>
      </default>
    </default>
    <default class="cube"><geom size="0.0125 0.0125 0.0125" mass="0.015"/></default>
  </default>

  <worldbody>
    <light pos="0.65 0.45 1.2" dir="-0.55 -0.45 -1.2"/>
    <camera name="front" pos="0.40 0 0.30" xyaxes="0 1 0 -0.7 0 0.714" fovy="45"/>
    <camera name="spectator" pos="0.53 -0.19 0.41" xyaxes="0.4 0.917 0 -0.536 0.234 0.811" fovy="38"/>
    <geom name="table" type="plane" size="2 2 0.1" rgba="0.74 0.71 0.67 1"/>
    <geom name="near_rail" size="0.003 0.6 0.0095" pos="0.112 0 0.0095" contype="0" conaffinity="0" rgba="0.5 0.52 0.56 1"/>
    <geom name="far_rail" size="0.003 0.6 0.0095" pos="0.228 0 0.0095" contype="0" conaffinity="0" rgba="0.5 0.52 0.56 1"/>

    <!-- A slab with a velocity, wound back every tick: it carries the cubes by friction alone. -->
    <body name="belt" pos="0.17 0 0.0105">
      <joint name="belt" type="slide" axis="0 -1 0" armature="1000"/>
      <geom name="belt" size="0.055 0.6 0.0095" rgba="0.2 0.21 0.23 1"/>
    </body>

    <body name="left_bin" pos="0.03 0.17 0">
      <geom name="left_bin_floor" size="0.05 0.05 0.002" pos="0 0 0.002" rgba="0.42 0.5 0.53 1"/>
      <geom size="0.05 0.002 0.018" pos="0 0.048 0.018" rgba="0.56 0.65 0.68 1"/>
      <geom size="0.05 0.002 0.018" pos="0 -0.048 0.018" rgba="0.56 0.65 0.68 1"/>
      <geom size="0.002 0.046 0.018" pos="0.048 0 0.018" rgba="0.56 0.65 0.68 1"/>
      <geom size="0.002 0.046 0.018" pos="-0.048 0 0.018" rgba="0.56 0.65 0.68 1"/>
    </body>
    <body name="right_bin" pos="0.03 -0.17 0">
      <geom name="right_bin_floor" size="0.05 0.05 0.002" pos="0 0 0.002" rgba="0.53 0.45 0.42 1"/>
      <geom size="0.05 0.002 0.018" pos="0 0.048 0.018" rgba="0.68 0.59 0.55 1"/>
      <geom size="0.05 0.002 0.018" pos="0 -0.048 0.018" rgba="0.68 0.59 0.55 1"/>
      <geom size="0.002 0.046 0.018" pos="0.048 0 0.018" rgba="0.68 0.59 0.55 1"/>
      <geom size="0.002 0.046 0.018" pos="-0.048 0 0.018" rgba="0.68 0.59 0.55 1"/>
    </body>

    <geom name="base" type="cylinder" size="0.04 0.02" pos="0 0 0.02" rgba="0.25 0.26 0.3 1"/>
    <body name="shoulder" pos="0 0 0.04" childclass="arm" gravcomp="1">
      <joint name="shoulder_pan" axis="0 0 -1" range="-110 110"/>
      <geom size="0.026 0.02 0.028" pos="0.012 0 0.03"/>
      <body name="upper_arm" pos="0.03 0 0.07" gravcomp="1">
        <joint name="shoulder_lift" range="-100 100"/>
        <geom class="servo" type="cylinder" size="0.018 0.022" zaxis="0 1 0"/>
        <geom size="0.011 0.016 0.058" pos="0 0 0.058"/>
        <body name="forearm" pos="0 0 0.116" gravcomp="1">
          <joint name="elbow_flex" range="-97 97"/>
          <geom class="servo" type="cylinder" size="0.016 0.019" zaxis="0 1 0"/>
          <geom size="0.0675 0.013 0.01" pos="0.0675 0 0"/>
          <body name="wrist" pos="0.135 0 0" gravcomp="1">
            <joint name="wrist_flex" range="-95 95"/>
            <geom class="servo" type="cylinder" size="0.014 0.016" zaxis="0 1 0"/>
            <!-- The hand's z axis points from the fingertips back to the wrist. -->
            <body name="hand" xyaxes="0 0 1 0 1 0" gravcomp="1">
              <joint name="wrist_roll" axis="0 0 1" range="-160 160"/>
              <geom type="cylinder" size="0.012 0.028" pos="0 0 -0.028"/>
              <geom class="servo" size="0.037 0.011 0.006" pos="0 0 -0.062"/>
              <camera name="wrist" pos="0 -0.04 -0.05" xyaxes="1 0 0 0 0.906 0.423" fovy="85"/>
              <site name="grasp" pos="0 0 -0.11" size="0.002" group="3"/>
              <body name="outer_jaw" pos="0.003 0 -0.092" childclass="jaw" gravcomp="1">
                <joint name="gripper" axis="1 0 0"/>
                <geom/>
              </body>
              <body name="inner_jaw" pos="-0.003 0 -0.092" childclass="jaw" gravcomp="1">
                <joint name="gripper_mirror" axis="-1 0 0"/>
                <geom/>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>

    <body name="cube0" pos="0.17 0.00 0.0325">
      <freejoint name="cube0"/>
      <geom name="cube0" class="cube"/>
    </body>
    <body name="cube1" pos="0.17 0.07 0.0325">
      <freejoint name="cube1"/>
      <geom name="cube1" class="cube"/>
    </body>
    <body name="cube2" pos="0.17 0.14 0.0325">
      <freejoint name="cube2"/>
      <geom name="cube2" class="cube"/>
    </body>
  </worldbody>

  <actuator>
    <position class="arm" joint="shoulder_pan"/>
    <position class="arm" joint="shoulder_lift"/>
    <position class="arm" joint="elbow_flex"/>
    <position class="arm" joint="wrist_flex"/>
    <position class="arm" joint="wrist_roll"/>
    <position class="jaw" joint="gripper"/>
    <position class="jaw" joint="gripper_mirror"/>
  </actuator>
</mujoco>
