from tomatodet.stack import prepare

prepare()  # mmrotate looks for the compiled ops once, when it is first imported
