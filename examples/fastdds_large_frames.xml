<?xml version="1.0" encoding="UTF-8"?>
<!-- For a camera's process: Fast DDS's usual 512 kB of shared memory drops raw 640x480 frames.
     This profile reaches only processes on the same machine. -->
<profiles xmlns="http://www.eprosima.com">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>frames</transport_id>
      <type>SHM</type>
      <segment_size>16777216</segment_size>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="large_frames" is_default_profile="true">
    <rtps>
      <userTransports><transport_id>frames</transport_id></userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
</profiles>
