# Model-written prompts for `vlachunk bench --text`. No setting was tuned on them.
prose:
  - Write a short story about a lighthouse keeper who finds a message in a bottle.
  - Explain to a curious teenager why the sky is blue and sunsets are red.
  - Describe a crowded night market, with its sounds and smells.
  - What should someone think about before adopting a dog?
  - Tell the history of the bicycle in a few paragraphs.
  - Write a speech for a teacher who is retiring after thirty years.
  - Compare living in a large city with living in the countryside.
  - How do vaccines train the immune system?
  - Write a diary entry by an astronaut on her first day in orbit.
  - Why did the printing press matter so much?
  - Give advice to a friend who is nervous about a job interview.
  - Write a review of an imaginary restaurant by the sea.
  - Explain how bees make honey.
  - Write a fable about a fox and a heron.
  - Is it better to read books or to listen to them? Argue both sides.
  - Describe a long train journey through the mountains in winter.
code:
  - Write a Python function that merges two sorted lists into one sorted list.
  - Write a Python class for a bank account, with deposit and withdraw methods.
  - Write a Python function that does a binary search.
  - Write a JavaScript function that removes duplicates from an array.
  - Write a Python script that reads a CSV file and prints each column's mean.
  - Write a C function that reverses a linked list.
  - Write a Python function that checks whether brackets are balanced.
  - Write a SQL query that finds the three customers who spent the most.
  - Write a Python function that multiplies two matrices.
  - Write a Python decorator that retries a function three times.
  - Write a Java method that tests whether a string is a palindrome.
  - Write a Python function for breadth-first search of a graph.
  - Write a Bash script that renames every .txt file to .md.
  - Write a Python function that converts Roman numerals to integers.
  - Write a Python class for a least-recently-used cache.
  - Write a Python function that flattens a nested list.
# Each instruction is given with each passage.
edit:
  instructions:
    - "Fix the spelling mistakes in this text, and give the whole text back:"
    - "Copy this text, changing Monday to Friday and nothing else:"
    - "Correct the typos in the following passage:"
    - "Repeat this passage with its spelling corrected:"
  passages:
    - >-
      The workshop opens on Monday at nine. Please bring your own safty glasses, and leave bags in the lockers by the
      door. We will begin by calibrating the arm, then record twenty short demonstrations before lunch. In the
      afternon each team trains a policy and tests it on the belt.
    - >-
      Our libary will close early on Monday while the roof is repaired. Books that are due that day can be returned
      through the slot in the side wall, and no fines will be charged. The reading room upstairs stays shut untill the
      paint has dried, which should take about a week.
    - >-
      The ferry to the island leaves on Monday from the north pier. Passengers with bicycles should arive half an hour
      early, because the lower deck fills quickly in summer. Hot drinks are sold on board, but the kitchen closes if
      the wether turns rough during the crossing.
    - >-
      Thank you for your order, which we posted on Monday. The parcel holds two cotton shirts and a woolen scarf,
      wrapped seperately as you asked. If anything does not fit, send it back within thirty days in the same box and we
      will refund the full ammount to your card.
    - >-
      The garden club meets on Monday to plan the spring beds. Last year the tomatos did well against the south wall,
      but slugs ate most of the lettuce. Members who have spare seeds are welcome to bring them along, and we will share
      them out at the begining of the evening.
    - >-
      A water main burst on Monday under the corner of Mill Lane. Engineers worked through the night and have now
      restored the suply to most homes. The road will stay closed to traffic for several days, and the number twelve bus
      is being diverted past the hospitle.
    - >-
      Rehearsals start on Monday in the school hall. Everyone should have learnt the first act by then, as we will not
      be useing scripts on stage. Costumes are being sewn by a group of parents, who would be greatful for any old
      curtains, buttons or lengths of ribbon.
    - >-
      The server will be upgraded on Monday between six and eight in the morning. During that time you will not be able
      to recieve mail or open shared folders. Save your work the night before, and tell the help desk if anything seems
      to be mising when you log in again.
