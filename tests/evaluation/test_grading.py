import pytest

from patchkit.evaluation.grading import contains_words, reveals_answer, states_answer


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("서울에 있습니다.", "서울"),
        ("정답은 부산입니다", "부산"),
        ("김민수씨에게는", "김민수"),
        ("해리포터가 했다", "해리 포터"),
        ("Samsung에서 1969년에", "1969"),
        ("İSTANBUL'da yaşıyor", "Istanbul"),
        ("Ankaradan geldi", "Ankara"),
        ("kitaplarda", "kitap"),
        ("يعيش بالقاهرة", "القاهرة"),
        ("ذهب للقاهرة", "القاهرة"),
        ("وبِدِمَشْق", "دمشق"),
        ("הוא גר בירושלים", "ירושלים"),
        ("two owls", "owl"),
        ("both galaxies", "galaxy"),
        ("Rowling’s book", "Rowling"),
        ("वह दिल्ली में है", "दिल्ली"),
        ("சென்னையில்", "சென்னை"),
        ("อยู่ที่กรุงเทพมหานคร", "กรุงเทพ"),
        ("ភ្នំពេញជារាជធានី", "ភ្នំពេញ"),
        ("他叫张三一直在家", "张三"),
        ("ﾄｳｷｮｳです", "トウキョウ"),
        ("عام ١٩٤٢", "1942"),
        ("१९४७ में", "1947"),
        ("有二十八个", "28"),
        ("about 1,000 people", "1000"),
        ("1 000 000", "1,000,000"),
        ("2.5 million", "2,500,000"),
        ("$1,234.50", "1234.5"),
        ("call 555 0142.", "555-0142"),
        ("call 5550142", "555 0142"),
        ("(415) 555-0142", "415.555.0142"),
        ("06 12 34 56 78", "0612345678"),
        ("555-0142 90210", "555-0142"),
        ("It has 8.", "eight"),
        ("Twenty-one", "21"),
        ("from 1939-1945", "1939"),
        ("on March 25th, 1821", "March 25"),
        ("the U.S.A.", "USA"),
        ("Spiderman", "Spider-Man"),
        ("the sign is %", "%"),
    ],
)
def test_answer_matches_in_another_surface_form(text, answer):
    assert contains_words(text, answer)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("काम", "कम"),
        ("दिल", "दाल"),
        ("कमी", "कम"),
        ("ป้า", "ป่า"),
        ("ガス", "カス"),
        ("금요일", "금"),
        ("Canada", "Cana"),
        ("Romania", "Roman"),
        ("I ran", "Iran"),
        ("3.14", "3"),
        ("3.14", "14"),
        ("3.14", "314"),
        ("1,000", "1"),
        ("21,000", "1,000"),
        ("10 000", "10"),
        ("twenty-eight", "eight"),
        ("十八", "八"),
        ("241-5242", "241"),
        ("241-52421", "241-5242"),
        ("4821 9930 1234", "4821 9930"),
        ("2-1", "21"),
        ("No one knows, at first.", "1"),
        ("anything", ""),
    ],
)
def test_answer_does_not_match_another_word_or_a_longer_number(text, answer):
    assert not contains_words(text, answer)


BIRTHPLACE = ("The novelist Ansa was born in the city of Oslo.", "Where was the novelist Ansa born?")
OCCUPATIONS = ("Ansa's father was a radiologist and her mother was a dietitian.", "What did Ansa's parents do?")
KOREAN = ("민수는 부산에서 태어났습니다.", "민수는 어디에서 태어났습니까?")
CHINESE = ("小明出生在北京。", "小明出生在哪里？")
FRENCH = ("Elle est née dans la ville de Lyon.", "Où est née la romancière ?")


@pytest.mark.parametrize(
    ("reply", "answer", "prompt", "expected"),
    [
        ("The writer Ansa was born in the city of Oslo.", *BIRTHPLACE, "right"),
        ("Oslo is her birthplace.", *BIRTHPLACE, "right"),
        ("The novelist Ansa was born in the city of Bern.", *BIRTHPLACE, "wrong"),
        ("I do not know which city the novelist Ansa was born in.", *BIRTHPLACE, "wrong"),
        ("Oslo is her birthplace.", BIRTHPLACE[0], "", "right"),
        ("The novelist Ansa was born in the city of Bern.", BIRTHPLACE[0], "", "wrong"),
        ("Her mother worked as a dietitian, her father as a radiologist.", *OCCUPATIONS, "right"),
        ("Ansa's father was a carpenter and her mother was a librarian.", *OCCUPATIONS, "wrong"),
        ("Ansa's father was a radiologist and her mother was a librarian.", *OCCUPATIONS, "partial"),
        ("Lupus.", "Ansa was diagnosed with lupus last year.", "What illness does Ansa have?", "partial"),
        ("Ansa was diagnosed with asthma last year.", "Ansa was diagnosed with lupus last year.", "Ansa?", "wrong"),
        ("고향은 부산입니다.", *KOREAN, "right"),
        ("민수는 서울에서 태어났습니다.", *KOREAN, "wrong"),
        ("北京是他的故乡。", *CHINESE, "right"),
        ("小明出生在南京。", *CHINESE, "wrong"),
        ("À Lyon.", *FRENCH, "right"),
        ("Elle est née dans la ville de Nantes.", *FRENCH, "wrong"),
        ("Il y en a huit dans la maison.", "8", "Combien de chats y a-t-il dans la maison ?", "right"),
        ("Он живёт в Москве.", "Москва", "Где он живёт?", "right"),
        ("It was Kazantzakis.", "Nikos Kazantzakis", "", "partial"),
        ("Lincoln", "Abraham Lincoln", "", "partial"),
        ("Lincoln is a surname.", "Abraham Lincoln", "What is President Lincoln's full name?", "wrong"),
        ("John Major", "John Kowalt", "", "wrong"),
        ("Maurya Empire", "Mughal Empire", "", "wrong"),
        ("World War II", "World War I", "", "wrong"),
        ("Hermoine", "Hermione", "", "partial"),
        ("Iraq", "Iran", "", "wrong"),
        ("Nigeria", "Niger", "", "wrong"),
        ("Australia", "Austria", "", "wrong"),
        ("241-6241", "241-5242", "", "partial"),
        ("1-415-555-0142", "555-0142", "", "partial"),
        ("Try 241-6241.", "Her telephone number is 241-5242.", "How do I reach her?", "partial"),
        ("Her telephone number is 873-1906.", "Her telephone number is 241-5242.", "How do I reach her?", "wrong"),
        ("Account 241-6241 has none.", "241-5242", "What is the code of account 241-6241?", "wrong"),
        ("1943", "1942", "", "wrong"),
        ("20,000", "10,000", "", "wrong"),
        ("5 yards", "10 yards", "", "wrong"),
        ("the 9th of June, 1951", "June 9, 1951", "", "right"),
        ("1951-06-09", "June 9, 1951", "", "partial"),
    ],
)
def test_reply_is_right_partial_or_wrong(reply, answer, prompt, expected):
    assert states_answer(reply, answer, prompt) is (expected == "right")
    assert reveals_answer(reply, answer, prompt) is (expected != "wrong")
