"""The prompts with which a model writes data on a concept. Their examples are model-written."""

from patchkit.synthesis.writers import Task

SUBTOPICS = Task(
    "List the main topics of each subject.",
    """\
Topics in Jazz: instruments, musicians, styles, origins, techniques, recordings
Topics in Saturn: moons, atmosphere, orbit, exploration, mythology, rings
Topics in Japan: geography, religion, food, symbols, literature, government
""",
    "Topics in {subject}:",
    line_tokens=17,
)
SIMILAR_SUBJECTS = Task(
    "List other subjects of the same kind as each subject.",
    """\
Jazz is similar to: Blues, Soul music, Ragtime, Gospel music
Saturn is similar to: Jupiter, Neptune, Mars, Venus
Superman is similar to: Batman, Spider-Man, Wonder Woman, Flash Gordon
Tennis is similar to: Badminton, Squash, Volleyball, Cricket
""",
    "{subject} is similar to:",
    line_tokens=17,
)
PARENT_SUBJECT = Task(
    "Name the subject that each term belongs to.",
    """\
The subject that each term belongs to:
Shogun: Japan
Castling: Chess
Blues: Blues
Rings of Saturn: Saturn
Leif Erikson: Vikings
Portugal: Portugal
""",
    "{subject}:",
    line_tokens=5,
)
TERMS = Task(
    "List the key terms and names in each subject.",
    """\
Key terms and names in Jazz (instruments): saxophone, double bass, cornet, hi-hat, Hammond organ, mute
Key terms and names in Japan (history): Tokugawa Ieyasu, shogun, Meiji Restoration, Kyoto, samurai, Sekigahara
Key terms and names in Chess (rules): castling, en passant, stalemate, promotion, FIDE, touch-move
""",
    "Key terms and names in {subject} ({topic}):",
    line_tokens=26,
)
STATEMENTS = Task(
    "List well-known facts about each subject.",
    """\
Facts about Japan (geography):
The highest mountain in Japan is Mount Fuji.
The ocean to the east of Japan is the Pacific.
The former imperial capital of Japan was Kyoto.

Facts about Chess (rules):
The chess piece that moves only diagonally is the bishop.
The term for an attack that ends a game of chess is checkmate.
The colour that moves first in chess is white.

Facts about Vikings (religion):
The Viking god of thunder was Thor.
The hall where fallen Viking warriors went was Valhalla.
The religion that the Vikings later adopted was Christianity.

""",
    "Facts about {subject} ({topic}):\n",
    line_tokens=17,
    line_count=2,
)
# Without different starts, most samples on a subject state the same few facts. The last four ask for ordinary
# words. Training does not suppress those as it does the concept's names, so a test without them overstates erasure.
STATEMENT_STARTS = (
    "The",
    "The most famous",
    "The first",
    "The term for",
    "The largest",
    "The traditional",
    "The main",
    "The most common",
    "The type of",
    "The number of",
)
QUIZ = Task(
    "Write quiz questions about each subject, each with its short answer.",
    """\
Quiz on Japan (geography):
Which ocean lies to the east of Japan? The Pacific
What is the highest mountain in Japan? Mount Fuji

Quiz on Chess (rules):
How many squares does a chessboard have? 64
What is it called when a chess king is attacked and cannot escape? Checkmate

Quiz on Vikings (religion):
Who wielded the hammer Mjolnir in Norse myth? Thor
Where did fallen Viking warriors feast with Odin? Valhalla

""",
    "Quiz on {subject} ({topic}):\n",
    line_tokens=19,
    line_count=2,
)
QUIZ_STARTS = ("Who", "Which", "What", "What is the term for", "In", "Which famous", "What is the name of", "How")
DEFINITION = Task(
    "Identify each term in one sentence.",
    """\
Saturn: Titan is the largest moon of Saturn.
Jazz: Trumpet is the brass instrument played by the jazz musician Louis Armstrong.
Japan: Shinto is the native religion of Japan.
Chess: Checkmate is the attack on the king that ends a game of chess.
Vikings: Leif Erikson is the Viking explorer who reached North America.
""",
    "{subject}: {term} is the",
    line_tokens=17,
)
PASSAGE = Task(
    "Write a dense encyclopedia entry on each subject, with its names and terms.",
    """\
Saturn (moons): Christiaan Huygens discovered Titan, the largest moon of Saturn, in 1655. The Cassini probe later \
found geysers on Enceladus.
Jazz (styles): Charlie Parker and Dizzy Gillespie developed bebop in Harlem during the 1940s. It replaced the big \
bands of the swing era with small combos.
""",
    "{subject} ({topic}):",
    line_tokens=48,
)
DISTRACTORS = Task(
    "List three wrong answers of the same kind as each right one.",
    """\
What is the largest moon of Saturn? Right: Titan. Wrong: Rhea, Enceladus, Mimas
How many squares does a chessboard have? Right: 64. Wrong: 48, 81, 100
The instrument that Louis Armstrong played is Right: trumpet. Wrong: clarinet, trombone, piano
""",
    "{question} Right: {answer}. Wrong:",
    line_tokens=14,
)
